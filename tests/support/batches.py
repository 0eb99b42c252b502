"""Batches, as tests submit and follow them."""

import asyncio
import json
from datetime import timedelta

import pytest
from django.utils import timezone

from proxy.batches.models import Batch, File, Owner
from proxy.batches.running import batch_run, feeder, runner
from tests.support.clock import eventually
from tests.support.engine import answer
from tests.support.files import line, uploaded

CHAT_PATH = "/v1/chat/completions"
ENDED = ("completed", "failed", "expired", "cancelled")


class Submitted:
    def __init__(self, gateway, created, key):
        self.gateway, self.created, self.id, self.key = gateway, created, created["id"], key

    async def now(self):
        reply = await self.gateway.get(f"/v1/batches/{self.id}", key=self.key)
        assert reply.status == 200, reply.body
        return reply.json()

    async def until(self, condition):
        async def look():
            return condition(batch := await self.now()) and batch

        return await eventually(look)

    async def ended(self):
        return await self.until(lambda batch: batch["status"] in ENDED)

    async def waiting_for(self, code):
        batch = await self.until(lambda batch: (batch["waiting"] or {}).get("code") == code)
        return batch["waiting"]["message"]

    async def has_completed(self, count):
        return await self.until(lambda batch: batch["request_counts"]["completed"] >= count)

    def cancel(self):
        return self.gateway.post(f"/v1/batches/{self.id}/cancel", b"", key=self.key)

    async def lines(self, kind):
        """Those of its "output" or its "error" file, once it has ended."""
        if not (file_id := (await self.ended())[f"{kind}_file_id"]):
            return []
        reply = await self.gateway.get(f"/v1/files/{file_id}/content", key=self.key)
        return [json.loads(text) for text in reply.body.splitlines()]

    async def has_one_answer_and_one_record_for_each_of(self, count, *, among=None):
        """The first lines, or any of the first `among`: one on an open connection can overtake another."""
        output = await self.lines("output")
        numbers = [int(each["custom_id"]) for each in output]
        assert len(numbers) == count, numbers
        assert numbers == [number for number in range(among or count) if number in numbers], numbers
        of_others = {reply.headers.get("x-request-id") for reply in self.gateway.replies}
        records = {record.id for record in await self.gateway.records()} - of_others
        assert {each["response"]["request_id"] for each in output} == records


def requests(count, **body):
    return b"\n".join(line(str(number), **body) for number in range(count))


async def submit(gateway, content, *, key=None, headers=None, **fields):
    file_id = await uploaded(gateway, content, key=key)
    fields = {"input_file_id": file_id, "endpoint": CHAT_PATH, "completion_window": "24h"} | fields
    reply = await gateway.post("/v1/batches", fields, key=key, headers=headers)
    assert reply.status == 200, reply.body
    return Submitted(gateway, reply.json(), key)


def stored_batch(id, key, owner=None, **fields):
    """The rows of a batch that no runner takes, and of its input, which has no content."""
    owned = (owner or Owner(key.team_id, key.owner_id, "" if key.owner_id else f"key:{key.pk}/")).fields()
    tomorrow = timezone.now() + timedelta(days=1)
    file = File(**owned, purpose=File.Purpose.INPUT, is_draft=False, expires_at=tomorrow)
    file.sealed_name = file.seal(b"private.jsonl", "name")
    file.save()
    usual = {"endpoint": CHAT_PATH, "model": "chat", "status": "in_progress", "expires_at": tomorrow}
    batch = Batch(id=id, key=key, input_file_id=file.pk, lease_until=None, **owned, **usual | fields)
    batch.sealed_metadata = batch.seal(b'{"study": "private"}', "metadata")
    batch.save()
    return batch


class Valve:
    """An engine's reply, which answers only as many requests as it has been told to."""

    def __init__(self, answers=0):
        self._left = asyncio.Semaphore(answers)

    def let(self, answers=100_000):
        for _ in range(answers):
            self._left.release()

    async def __call__(self, request):
        if (await request.json()).get("user") != "interactive":
            await self._left.acquire()
        return await answer()(request)


@pytest.fixture
def hurried_batches(monkeypatch):
    for module, name in (
        (runner, "LOOK_SECONDS"),
        (runner, "STORE_SECONDS"),
        (feeder, "MAX_RETRY_SECONDS"),
        (batch_run, "RETRY_SECONDS"),
    ):
        monkeypatch.setattr(module, name, 0.02)
