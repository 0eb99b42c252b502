"""What is on the disk: that it is sealed, that damage shows, and when it goes."""

import os
from dataclasses import replace
from datetime import timedelta

import pytest
import time_machine
from django.db import connection
from django.utils import timezone

from llmflow.core import config
from llmflow.core.db.queries import run_query
from llmflow.leavers.erasure import erase
from proxy.batches import files, keys, storage, upkeep
from proxy.batches.drafts import Draft
from proxy.batches.models import Batch, File
from proxy.errors import ApiError
from tests.support.accounts import OPERATOR, make_cast
from tests.support.files import stored_parts, upload

CONTENT = b"a private prompt\n" * 5000


async def content_of(file):
    as_stored = await run_query(File.objects.filter(pk=file.pk).get)
    return b"".join([piece async for piece in files.read(as_stored)])


async def refusal(file):
    with pytest.raises(ApiError) as raised:
        await content_of(file)
    return raised.value.code


def change_settings(**settings):
    active = config.current()
    config.activate(replace(active, batches=replace(active.batches, **settings)))


def later(**span):
    return time_machine.travel(timezone.now() + timedelta(**span))


def rows():
    with connection.cursor() as cursor:
        cursor.execute("SELECT * FROM batches_file")
        return [[bytes(cell) if isinstance(cell, memoryview) else cell for cell in row] for row in cursor]


async def test_neither_the_content_nor_the_name_is_stored_in_clear(store):
    await store(CONTENT, filename="private.jsonl")
    assert len(stored_parts()) > 3
    assert not [part for part in stored_parts() if b"private" in part.read_bytes()]
    assert {path.stat().st_mode & 0o077 for part in stored_parts() for path in (part, part.parent)} == {0}
    assert "private" not in str(await run_query(rows))


async def test_a_part_that_is_changed_cut_moved_or_missing_is_noticed(store):
    file = await store(CONTENT)
    paths = stored_parts()
    await store(CONTENT)
    others = [path.read_bytes() for path in stored_parts() if path not in paths]
    parts = first, second, third, *rest = [path.read_bytes() for path in paths]
    for damaged in [
        [first, second[:-1] + bytes([second[-1] ^ 1]), third, *rest],
        [b"\x02" + first[1:], *parts[1:]],
        [first, third, second, *rest],
        [*parts[:-1], parts[-1][:-1]],
        [*parts[:-1], b""],
        others,
    ]:
        for path, part in zip(paths, damaged, strict=True):
            path.write_bytes(part)
        assert await refusal(file) == "file_damaged"
    for path, part in zip(paths, parts, strict=True):
        path.write_bytes(part)
    assert await content_of(file) == CONTENT
    paths[-1].unlink()
    assert await refusal(file) == "file_damaged"
    await run_query(lambda: File.objects.update(parts=len(parts) - 1))
    assert await refusal(file) == "file_damaged"


async def test_a_damaged_download_ends_short_of_its_length(gateway, store):
    file = await store(CONTENT)
    stored_parts()[-1].write_bytes(b"")
    reply = await gateway.get(f"/v1/files/{file.pk}/content")
    assert CONTENT.startswith(reply.body)
    assert len(reply.body) < int(reply.headers["content-length"])


async def test_a_sealed_value_opens_only_in_its_own_place(store):
    one, other = await store(b""), await store(b"")
    sealed = one.seal(b"an answer", "line 1")
    assert one.open(sealed, "line 1") == b"an answer"
    for row, context in [(one, "line 2"), (other, "line 1")]:
        with pytest.raises(ApiError):
            row.open(sealed, context)


def test_what_format_1_sealed_still_opens():
    sealed = bytes.fromhex(
        "010f56fc59b6593d188d449bfdc749ed9398f85fc4c4f4740bea1a1ff071f1effa43171da80b1c"
        "3d131a9362d99121e16aef71219933f724fbed3d42cd41e9eb70c743466643b59d2d2d74fea7"
    )
    assert keys.open_sealed(bytes(range(32)), sealed, "content") == b"kept"


async def test_the_key_can_be_changed_and_the_old_one_then_dropped(gateway, store):
    first, second = config.current().master_key_file, config.current().cache_salt_key_file
    file = await store(CONTENT)
    change_settings(encryption_key_file=first)
    assert await content_of(file) == CONTENT
    await upkeep.reseal_keys()

    change_settings(encryption_key_file=second)
    assert await refusal(file) == "file_key_missing"
    assert [each["status"] for each in (await gateway.get("/v1/files")).json()["data"]] == ["error"]

    change_settings(previous_encryption_key_file=first)
    assert await content_of(file) == CONTENT
    await upkeep.reseal_keys()
    change_settings(previous_encryption_key_file=None)
    assert await content_of(file) == CONTENT


async def test_an_expired_file_is_gone_at_once_and_then_removed(gateway, store):
    short, usual = await store(b"x", **{"expires_after[seconds]": 3600}), await store(b"x")
    with later(hours=2):
        assert (await gateway.get(f"/v1/files/{short.pk}/content")).status == 404
        await upkeep.remove_expired()
    assert [part.parent.name for part in stored_parts()] == [usual.pk]
    assert await run_query(File.objects.get) == usual


async def test_what_a_dead_process_was_writing_is_removed_and_cannot_be_published(store):
    draft = Draft((await store(b"x")).owner, File.Purpose.OUTPUT, storage.current())
    await draft.begin(0)
    await draft.write(CONTENT)
    await draft.close()
    await upkeep.remove_expired()
    assert len(stored_parts()) > 1
    with later(minutes=3):
        await upkeep.remove_expired()
    assert len(stored_parts()) == 1
    with pytest.raises(ApiError):
        await run_query(draft.publish, "results.jsonl")


async def test_a_file_that_a_batch_is_reading_is_removed_only_after_that(gateway, store):
    file = await store(CONTENT)
    batch = Batch(**file.owner.fields(), input=file, expires_at=file.expires_at, lease_until=None)
    await run_query(batch.save)
    assert (await gateway.request("DELETE", f"/v1/files/{file.pk}")).status == 200
    await upkeep.remove_expired()
    assert (await gateway.get(f"/v1/files/{file.pk}")).status == 404
    assert await content_of(file) == CONTENT
    await run_query(lambda: Batch.objects.update(input=None))
    await upkeep.remove_expired()
    assert stored_parts() == []


async def test_results_are_stored_past_the_quota_and_then_nothing_more_is(gateway, store):
    owner = (await store(b"x")).owner
    change_settings(team_quota_bytes=100)
    async with files.writing(owner, File.Purpose.OUTPUT) as draft:
        await draft.write(CONTENT)
        await draft.close()
        results = await run_query(draft.publish, "results.jsonl")
    assert await content_of(results) == CONTENT
    assert (await upload(gateway, b"x")).error["code"] == "file_quota_exceeded"


async def test_erasing_a_person_destroys_their_files(gateway, store):
    person = (await run_query(make_cast)).member
    theirs, kept = await store(CONTENT, key=await gateway.new_key(owner=person)), await store(b"x")
    front_end = (await gateway.admin("POST", "keys", {"team": "chem", "acts_for_users": True})).json()["key"]
    await run_query(lambda: person.addresses.create(address="ann@north.example", source="mail"))
    await store(CONTENT, key=front_end, headers={"x-openwebui-user-email": "Ann@north.example"})
    await run_query(erase, OPERATOR, person)
    assert await refusal(theirs) == "file_key_missing"
    await upkeep.remove_expired()
    assert [part.parent.name for part in stored_parts()] == [kept.pk]


async def test_parts_without_a_row_stay_until_they_would_have_expired(store):
    kept, stray = await store(b"x"), await store(b"x")
    await run_query(File.objects.filter(pk=stray.pk).delete)
    await upkeep.remove_strays()
    assert len(stored_parts()) == 2
    for part in stored_parts():
        os.utime(part, (0, 0))
    await upkeep.remove_strays()
    assert [part.parent.name for part in stored_parts()] == [kept.pk]


async def test_a_replica_with_a_folder_of_its_own_refuses_while_any_file_is_elsewhere(
    gateway, store, tmp_path
):
    shared = config.current().batches.folder
    file = await store(b"x")
    change_settings(folder=tmp_path / "own")
    assert (await upload(gateway, b"x")).error["code"] == await refusal(file) == "storage_not_shared"
    with later(days=8):
        await upkeep.remove_expired()
    assert await run_query(File.objects.exists)

    change_settings(folder=shared)
    with later(days=8):
        await upkeep.remove_expired()
    assert stored_parts() == []
    change_settings(folder=tmp_path / "own")
    assert await content_of(await store(b"y")) == b"y"


async def test_a_storage_that_fails_is_named_in_the_log_and_not_to_the_client(gateway, tmp_path, caplog):
    change_settings(folder=tmp_path / "master.key")
    reply = await upload(gateway, b"x")
    assert reply.error["code"] == "storage_unavailable"
    assert "master.key" in caplog.text
    assert b"master.key" not in reply.body
