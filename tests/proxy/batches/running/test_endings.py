"""Cancelling, expiry, and what happens to a batch's key."""

from datetime import timedelta

import pytest
from django.utils import timezone

from accounts.models import RoleBinding, Team, User
from llmflow.core.db.queries import run_query
from proxy.batches.models import Batch, File
from proxy.batches.running import feeder, runner
from tests.support.accounts import make_key
from tests.support.batches import requests, submit
from tests.support.clock import Clock, eventually
from tests.support.files import stored_parts


async def cancel(batch):
    assert (await batch.cancel()).json()["status"] == "cancelling"


async def expire(batch):
    await run_query(lambda: Batch.objects.update(expires_at=timezone.now()))


either_ending = pytest.mark.parametrize(("end", "status"), [(cancel, "cancelled"), (expire, "expired")])


async def under_way(gateway, engine, valve, **options):
    """Of ten lines, three have their answer, four are at the engine, and three wait."""
    valve.let(3)
    batch = await submit(gateway, requests(10), **options)
    await batch.has_completed(3)
    await eventually(lambda: engine.running == 4 and waiting(gateway) == 3)
    return batch


def waiting(gateway):
    return gateway.gateway.dispatcher.pools["main"].snapshot().waiting


async def owned_key():
    """The key's path in the admin API, its secret, and another of its owner's."""

    def make():
        owner = User.objects.create(name="ada")
        RoleBinding.objects.create(user=owner, role="member", team=Team.objects.get(name="nlp"))
        return make_key(owner=owner), make_key(owner=owner)

    (key, secret), (_, other) = await run_query(make)
    return f"keys/{key.id}", secret, other


@either_ending
async def test_running_lines_finish_and_the_rest_cost_nothing(gateway, engine, valve, end, status):
    batch = await under_way(gateway, engine, valve)
    await end(batch)
    await eventually(lambda: not waiting(gateway))
    valve.let()
    ended = await batch.ended()
    assert (ended["status"], bool(ended[f"{status}_at"])) == (status, True)
    assert ended["request_counts"] == {"total": 10, "completed": 7, "failed": 3}
    await batch.has_one_answer_and_one_record_for_each_of(7)
    assert [
        (each["custom_id"], each["response"], each["error"]["code"]) for each in await batch.lines("error")
    ] == [(number, None, f"batch_{status}") for number in "789"]
    assert (await batch.cancel()).status == (200 if end is cancel else 409)


@either_ending
@pytest.mark.long
async def test_lines_that_take_too_long_to_finish_are_stopped_and_charged(start, engine, valve, end, status):
    gateway = await start(clock=(clock := Clock()))
    batch = await under_way(gateway, engine, valve)
    await end(batch)
    await eventually(lambda: not waiting(gateway))
    clock.advance(feeder.ENDING_SECONDS)
    assert [each["error"]["code"] for each in await batch.lines("error")] == [f"batch_{status}"] * 7
    records = await gateway.records()
    assert [(record.outcome, record.cost > 0) for record in records[3:]] == [("aborted", True)] * 4
    assert (await run_query(Batch.objects.get)).cost == sum(record.cost for record in records)


async def test_revoking_its_key_cancels_a_batch_and_keeps_its_results(gateway, engine, valve):
    path, secret, other = await owned_key()
    batch = await under_way(gateway, engine, valve, key=secret)
    batch.key = other
    await gateway.admin("DELETE", path)
    ended = await batch.ended()
    assert (ended["status"], ended["errors"]["data"][0]["code"]) == ("cancelled", "key_revoked")
    assert (len(await batch.lines("output")), len(await batch.lines("error"))) == (3, 7)
    assert [record.outcome for record in await gateway.records()] == ["completed"] * 3 + ["aborted"] * 4


@pytest.mark.long
async def test_rotating_its_key_leaves_a_batch_running(gateway, engine, valve):
    path, secret, batch_key = await owned_key()
    batch = await under_way(gateway, engine, valve, key=secret)
    batch.key = batch_key
    assert (await gateway.admin("POST", f"{path}/rotate", {"grace_period": "0s"})).status == 200
    assert (await gateway.get("/v1/models", key=secret)).status == 401
    valve.let()
    await batch.has_one_answer_and_one_record_for_each_of(10)


async def test_a_suspended_keys_batch_waits_and_pays_once_for_each_line(gateway, engine, valve):
    path, secret, other = await owned_key()
    batch = await under_way(gateway, engine, valve, key=secret)
    batch.key = other
    await gateway.admin("POST", f"{path}/suspend")
    assert "suspended" in await batch.waiting_for("key_suspended")
    await eventually(lambda: not waiting(gateway))
    valve.let()
    await batch.has_completed(7)
    assert len(engine.received) == 7
    await gateway.admin("POST", f"{path}/resume")
    await batch.has_one_answer_and_one_record_for_each_of(10)
    assert len(engine.received) == 10


@pytest.mark.long
async def test_a_batch_outlasts_the_deletion_of_its_input(gateway, engine, valve):
    batch = await under_way(gateway, engine, valve)
    await gateway.request("DELETE", f"/v1/files/{batch.created['input_file_id']}")
    await cancel(batch)
    await eventually(lambda: not waiting(gateway))
    valve.let()
    assert [each["custom_id"] for each in await batch.lines("error")] == ["7", "8", "9"]
    assert await run_query(File.objects.unused().count) == 3


@pytest.mark.long
async def test_a_batch_whose_input_is_lost_fails_and_keeps_what_was_paid_for(start, engine, valve):
    first = await start()
    batch = await under_way(first, engine, valve)
    for part in stored_parts():
        part.unlink()
    batch.key, batch.gateway = first.key, await start()
    ended = await batch.ended()
    assert (ended["status"], ended["errors"]["data"][0]["code"]) == ("failed", "file_damaged")
    await batch.has_one_answer_and_one_record_for_each_of(3, among=7)


@pytest.mark.long
async def test_a_batch_is_forgotten_once_its_files_are_gone(gateway):
    old, recent = [await submit(gateway, requests(1)) for _ in range(2)]
    for batch, days in ((old, 9), (recent, 7)):
        await batch.ended()
        expiry = timezone.now() - timedelta(days=days)
        await run_query(
            lambda batch=batch, at=expiry: Batch.objects.filter(pk=batch.id).update(expires_at=at)
        )
    await runner.remove_old()
    assert [each["id"] for each in (await gateway.get("/v1/batches")).json()["data"]] == [recent.id]
