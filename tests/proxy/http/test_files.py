"""/v1/files: what it answers, whom it answers, and what a refusal leaves behind."""

import asyncio
import contextlib
import random
from datetime import timedelta

import pytest
from django.utils import timezone

from accounts.actor import Actor
from accounts.identity import session_store
from accounts.models import Key, RotationSchedule, Team
from accounts.services import rotation, tokens
from accounts.services.keys import create_key
from llmflow.asgi import application
from llmflow.core.db.queries import run_query
from proxy.batches import drafts, storage
from proxy.batches.models import File
from proxy.errors import ApiError
from proxy.http import places
from proxy.limits import memory
from tests.support.accounts import OPERATOR, make_cast, make_key
from tests.support.clock import eventually
from tests.support.configuration import ROTATION
from tests.support.files import batches, form, stored_parts, upload, uploaded

KB = 1000
CONTENT = random.Random(0).randbytes(150 * KB)


@pytest.fixture
def start(start_gateway, monkeypatch):
    monkeypatch.setattr(drafts, "PART_BYTES", 40 * KB)
    return lambda settings="", *more: start_gateway(batches(settings), *more)


async def nothing_is_left():
    return not (stored_parts() or await run_query(File.objects.exists) or memory.account.used)


async def listed(gateway, query="", **options):
    return [file["id"] for file in (await gateway.get(f"/v1/files{query}", **options)).json()["data"]]


class SlowUpload:
    """Sends its body when told to. Without `declared`, it is chunked."""

    def __init__(self, gateway, content, *, declared=True):
        self.body, headers = form(content)
        headers |= {"authorization": f"Bearer {gateway.key}"}
        headers |= {"content-length": str(len(self.body))} if declared else {}
        scope = {"type": "http", "method": "POST", "path": "/v1/files", "client": ["127.0.0.1", 1]}
        scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items()]
        self.inbox, self.sent, self.was_asked = asyncio.Queue(), [], False
        self.task = asyncio.create_task(application(scope, self._receive, self._send))

    async def _receive(self):
        self.was_asked = True
        return await self.inbox.get()

    async def _send(self, message):
        self.sent.append(message)

    def send(self, size=None):
        piece, self.body = self.body[:size], self.body[size or len(self.body) :]
        self.inbox.put_nowait({"type": "http.request", "body": piece, "more_body": bool(self.body)})
        return self

    async def status(self):
        await self.task
        return self.sent[0]["status"]


async def test_a_file_is_uploaded_described_downloaded_and_deleted(start):
    gateway = await start()
    file = (await upload(gateway, CONTENT, filename="C:\\data\\sweep é.jsonl")).json()
    path = f"/v1/files/{file['id']}"
    assert file == {
        "id": file["id"],
        "object": "file",
        "bytes": len(CONTENT),
        "created_at": file["created_at"],
        "expires_at": file["created_at"] + 168 * 3600,
        "filename": "sweep é.jsonl",
        "purpose": "batch",
        "status": "processed",
    }
    assert (await gateway.get(path)).json() == file
    download = await gateway.get(f"/files/{file['id']}/content/")
    assert (download.body, download.headers["content-length"]) == (CONTENT, str(len(CONTENT)))
    assert download.headers["content-disposition"].startswith("attachment")

    assert (await gateway.request("DELETE", path)).json() == {
        "id": file["id"],
        "object": "file",
        "deleted": True,
    }
    assert (await gateway.get(path)).error["code"] == "file_not_found"
    assert await nothing_is_left()


@pytest.mark.parametrize("size", [0, 40 * KB])
async def test_a_file_that_ends_where_a_part_does_comes_back_whole(start, size):
    gateway = await start()
    reply = await gateway.get(f"/v1/files/{await uploaded(gateway, CONTENT[:size])}/content")
    assert (reply.status, reply.body) == (200, CONTENT[:size])


async def test_the_list_is_paged_in_either_order_even_when_files_are_of_one_moment(start):
    gateway = await start()
    ids = [await uploaded(gateway, b"x") for _ in range(3)]
    assert await listed(gateway) == ids[::-1]
    assert await listed(gateway, "?purpose=batch_output") == []
    await run_query(lambda: File.objects.update(created_at=timezone.now()))
    first = (await gateway.get("/v1/files?order=asc&limit=2")).json()
    rest = (await gateway.get(f"/v1/files?order=asc&limit=2&after={first['last_id']}")).json()
    assert [file["id"] for file in first["data"] + rest["data"]] == sorted(ids)
    assert (first["has_more"], rest["has_more"]) == (True, False)
    for param, value in [("limit", "0"), ("limit", "9" * 5000), ("order", "up"), ("after", "%00")]:
        assert (await gateway.get(f"/v1/files?{param}={value}")).error["param"] == param


async def test_a_wrong_method_or_path_is_named_and_the_api_can_be_switched_off(start):
    gateway = await start()
    assert (await gateway.request("PUT", "/v1/files")).headers["allow"] == "GET, POST"
    assert (await gateway.get("/v1/files/a/b")).error["code"] == "unknown_endpoint"
    assert (await gateway.get("/v1/files/\x00")).error["code"] == "file_not_found"
    assert (await gateway.get("/v1/files", key="llmf-wrong")).status == 401
    gateway = await start("enabled = false")
    assert "switched files and batches off" in (await upload(gateway, b"x")).error["message"]


async def reaches(gateway, file_id, **options):
    """Every route has to agree."""
    path = f"/v1/files/{file_id}"
    statuses = {(await gateway.get(each, **options)).status for each in (path, f"{path}/content")}
    if not (is_listed := file_id in await listed(gateway, **options)):
        statuses.add((await gateway.request("DELETE", path, **options)).status)
    assert statuses == ({200} if is_listed else {404})
    return is_listed


def rotated_by(actor, key):
    return rotation.rotate_key(actor, Key.objects.get(pk=key.pk), grace_period=timedelta(hours=1))


async def test_a_file_is_its_persons_within_the_team_or_else_its_keys(start):
    gateway = await start()
    cast = await run_query(make_cast)
    own, other_own = [await gateway.new_key(owner=cast.org_admin) for _ in range(2)]
    elsewhere = await gateway.new_key("vision", owner=cast.org_admin)
    colleagues = await gateway.new_key(owner=cast.team_admin)
    teams, old_secret = await run_query(make_key)
    persons_file, keys_file = [await uploaded(gateway, b"x", key=key) for key in (own, old_secret)]
    new_secret = await run_query(rotated_by, OPERATOR, teams)

    keys = [own, other_own, elsewhere, colleagues, new_secret, gateway.key]
    assert [key for key in keys if await reaches(gateway, persons_file, key=key)] == [own, other_own]
    assert [key for key in keys if await reaches(gateway, keys_file, key=key)] == [new_secret]


async def test_an_admin_who_rotates_a_persons_key_does_not_get_their_files(start):
    gateway = await start()
    cast = await run_query(make_cast)
    key, own = await run_query(lambda: make_key(owner=cast.member))
    earlier = await uploaded(gateway, b"x", key=own)
    shown = await run_query(lambda: rotated_by(Actor.for_user(cast.team_admin), key))
    later = await uploaded(gateway, b"x", key=shown)

    assert not await reaches(gateway, earlier, key=shown)
    assert await reaches(gateway, later, key=shown)
    assert await listed(gateway, key=own) == [later, earlier]


def key_made_by(actor, owner):
    return create_key(actor, team=Team.objects.get(name="nlp"), owner=owner)[1]


async def test_an_admin_who_made_a_persons_key_does_not_get_its_files_with_another(start):
    gateway = await start()
    cast = await run_query(make_cast)
    lead = await run_query(Actor.for_user, cast.team_admin)
    handed_over, another = [await run_query(key_made_by, lead, cast.member) for _ in range(2)]
    file_id = await uploaded(gateway, b"x", key=handed_over)

    assert await reaches(gateway, file_id, key=handed_over)
    assert not await reaches(gateway, file_id, key=another)


def signed_in_by_link(maker, person):
    secret = session_store.start_session("link", person, "", link_made_by=maker)
    return session_store.actor_of(session_store.find_session(secret), "console", "")


def with_new_token(maker, person):
    return tokens.actor_of(tokens.create_token(maker, person)[0], "")


ACTING_AS = {
    "link": signed_in_by_link,
    "token": lambda admin, person: with_new_token(Actor.for_user(admin), person),
    "link, then token": lambda admin, person: with_new_token(signed_in_by_link(admin, person), person),
}


@pytest.mark.parametrize("way", ACTING_AS)
async def test_a_key_that_an_admin_gets_under_a_persons_name_does_not_reach_their_files(start, way):
    gateway = await start()
    cast = await run_query(make_cast)
    key, own = await run_query(lambda: make_key(owner=cast.member))
    private = await uploaded(gateway, b"x", key=own)
    as_them = await run_query(ACTING_AS[way], cast.proxy_admin, cast.member)
    made, rotated = await run_query(lambda: (key_made_by(as_them, None), rotated_by(as_them, key)))
    later = await uploaded(gateway, b"x", key=made)
    in_own_name = await run_query(lambda: key_made_by(Actor.for_user(cast.proxy_admin), cast.member))

    reached = [await listed(gateway, key=each) for each in (made, rotated, in_own_name, own)]
    assert reached == [[later], [later], [], [later, private]]


async def test_a_secret_that_a_lead_has_sent_to_vault_reaches_only_what_such_secrets_stored(
    start, monkeypatch
):
    gateway, in_vault = await start("", ROTATION), []
    monkeypatch.setattr(rotation, "write_secret", lambda _, secret, __: in_vault.append(secret))
    cast = await run_query(make_cast)
    key, own = await run_query(lambda: make_key(owner=cast.member))
    private = await uploaded(gateway, b"x", key=own)

    def send_to_vault():
        lead = Actor.for_user(cast.team_admin)
        periods = {"every": timedelta(days=30), "grace_period": timedelta(hours=1)}
        rotation.schedule_rotation(lead, key, target="vault:secret/keys/nlp/ann#key", **periods)
        RotationSchedule.objects.update(due_at=key.created_at)
        Key.objects.update(previous_expires_at=None)
        assert rotation.rotate_if_due(OPERATOR, key)
        rotation.clear_schedule(lead, key)

    await run_query(send_to_vault)
    assert not await reaches(gateway, private, key=in_vault[0])
    later = await uploaded(gateway, b"x", key=in_vault[0])
    await run_query(send_to_vault)
    assert [await listed(gateway, key=secret) for secret in in_vault] == [[later], [later]]


async def test_a_front_end_reaches_only_what_it_stored_for_the_person_whom_it_names(start):
    gateway = await start()
    cast = await run_query(make_cast)
    await run_query(lambda: cast.member.addresses.create(address="ann@north.example", source="mail"))
    own = await gateway.new_key(owner=cast.member)
    key, secret = await run_query(make_key)
    await gateway.admin("PATCH", f"keys/{key.pk}", {"acts_for_users": True})
    ann, bob, cy = (
        {"key": secret, "headers": {"x-openwebui-user-email": f"{name}@north.example"}}
        for name in ("ann", "bob", "cy")
    )
    private, anns, bobs = [await uploaded(gateway, b"x", **who) for who in ({"key": own}, ann, bob)]

    assert await listed(gateway, key=own) == [anns, private]
    assert [await listed(gateway, **who) for who in (ann, bob, cy, {"key": secret})] == [
        [anns],
        [bobs],
        [],
        [],
    ]


async def test_a_file_lives_as_long_as_it_asks_but_no_longer_than_the_retention(start):
    gateway = await start('retention = "2h"')
    for asked, given in [(3600, 3600), (86400, 7200)]:
        fields = {"expires_after[anchor]": "created_at", "expires_after[seconds]": asked}
        file = (await upload(gateway, b"x", **fields)).json()
        assert file["expires_at"] - file["created_at"] == given


async def test_a_wrong_form_is_refused_with_its_cause_and_leaves_nothing(start):
    gateway = await start()
    body, headers = form(CONTENT)
    file = body.partition(b"batch\r\n")[2]
    wrong = {
        "multipart/form-data": gateway.post("/v1/files", {"file": "x"}),
        '"purpose" must be': upload(gateway, CONTENT, purpose="fine-tune"),
        "3600 to": upload(gateway, CONTENT, **{"expires_after[seconds]": "60"}),
        "cut short": gateway.post("/v1/files", body[:-100], headers=headers),
        "for nothing else": gateway.post("/v1/files", file, headers=headers),
        "came as text": upload(gateway, CONTENT, filename=None),
        "one file": gateway.post(
            "/v1/files", body[:-4] + b"\r\n" + file.partition(b"\r\n")[2], headers=headers
        ),
        "Other fields": gateway.post("/v1/files", body.replace(b'"file"', b'"data"'), headers=headers),
        "Content-Encoding": upload(gateway, CONTENT, headers={"content-encoding": "gzip"}),
    }
    for cause, reply in wrong.items():
        assert cause in (await reply).error["message"]
    assert await nothing_is_left()


@pytest.mark.parametrize("setting", ["max_file_bytes", "team_quota_bytes"])
async def test_a_file_past_a_limit_is_refused_before_it_is_read_or_as_soon_as_that_shows(start, setting):
    gateway = await start(f"{setting} = {100 * KB}")
    declared = SlowUpload(gateway, CONTENT)
    assert (await declared.status(), declared.was_asked) == (413, False)
    assert await SlowUpload(gateway, CONTENT, declared=False).send(50 * KB).send(80 * KB).status() == 413
    assert (await upload(gateway, CONTENT[: 100 * KB + 1])).status == 413
    assert await nothing_is_left()
    assert (await upload(gateway, CONTENT[: 100 * KB])).status == 200


@pytest.mark.parametrize("declared", [True, False])
async def test_uploads_at_once_cannot_pass_the_quota_and_deleting_makes_room(start, declared):
    gateway = await start(f"team_quota_bytes = {320 * KB}")
    await uploaded(gateway, CONTENT)
    uploads = [SlowUpload(gateway, CONTENT, declared=declared).send() for _ in range(4)]
    statuses = [await each.status() for each in uploads]
    assert statuses.count(413) >= 3
    ids = await listed(gateway)
    assert len(ids) == 1 + statuses.count(200)
    await uploaded(gateway, CONTENT, key=await gateway.new_key("chem"))
    for file_id in ids:
        await gateway.request("DELETE", f"/v1/files/{file_id}")
    await uploaded(gateway, CONTENT * 2)


async def test_files_leave_room_on_the_disk(start, monkeypatch):
    gateway = await start()
    monkeypatch.setattr(
        storage.FolderStore, "room", lambda _: 100 * KB - sum(part.stat().st_size for part in stored_parts())
    )
    declared = SlowUpload(gateway, CONTENT)
    assert (await declared.status(), declared.was_asked) == (507, False)
    assert await SlowUpload(gateway, CONTENT, declared=False).send().status() == 507
    assert await nothing_is_left()


async def test_an_upload_that_is_abandoned_or_stalls_leaves_nothing(start):
    gateway = await start()
    abandoned = SlowUpload(gateway, CONTENT).send(100 * KB)
    await eventually(stored_parts)
    assert await listed(gateway) == []
    abandoned.inbox.put_nowait({"type": "http.disconnect"})
    await abandoned.task
    assert await nothing_is_left()

    gateway = await start("", 'limits { read_timeout = "50ms" }')
    assert await SlowUpload(gateway, CONTENT).send(100 * KB).status() == 408
    assert await nothing_is_left()


async def test_transfers_are_bounded_for_each_key_and_counted_in_the_account_of_memory(start, monkeypatch):
    gateway = await start()
    uploads = [SlowUpload(gateway, b"x") for _ in range(4)]
    await eventually(lambda: all(each.was_asked for each in uploads))
    assert memory.account.used == 4 * 3 << 20
    monkeypatch.setattr(places.transfers, "wait_seconds", 0.01)
    assert (await upload(gateway, b"x")).error["code"] == "files_busy"
    await uploaded(gateway, b"x", key=await gateway.new_key())
    assert [await each.send().status() for each in uploads] == [200] * 4


async def test_one_organisation_cannot_take_every_place_for_transfers(monkeypatch):
    monkeypatch.setattr(places.transfers, "wait_seconds", 0.01)
    async with contextlib.AsyncExitStack() as held:
        with pytest.raises(ApiError, match="files_busy"):
            for name in map(str, range(24)):
                await held.enter_async_context(places.transfers.take(("north", name, name, name)))
        await held.enter_async_context(places.transfers.take(("south", "chem", "ann", "key")))


async def test_a_download_reads_no_further_than_its_client_and_ends_when_that_leaves(start):
    gateway = await start()
    reply = gateway.get(f"/v1/files/{await uploaded(gateway, CONTENT)}/content")
    reply.reading.clear()
    await eventually(lambda: reply.body)
    await listed(gateway)
    assert len(reply.body) <= 80 * KB
    await reply.disconnect()
    assert memory.account.used == 0
