import asyncio
import gzip
import itertools
import json
import random
import zlib
from unittest.mock import AsyncMock

import pytest

from llmflow.asgi import application
from llmflow.core.turns import bulk
from proxy.errors import ApiError
from proxy.http.body import STEP_BYTES, ArrivingBody
from proxy.limits import memory
from tests.support.configuration import MASTER_KEY

LIMIT = 4 * STEP_BYTES
TEXT = random.Random(1).randbytes(1000) * (LIMIT // 1000)


async def gather(encoding, sent, piece_bytes=1 << 30):
    with memory.Allotment(memory.account, memory.holder_at(None)) as allotment:
        body = ArrivingBody("", encoding, LIMIT, allotment)
        for start in range(0, len(sent), piece_bytes):
            await body.add(sent[start : start + piece_bytes])
        assert allotment.size >= len(body.whole())
        return body.whole()


@pytest.mark.parametrize("piece_bytes", [7, 1 << 30])
@pytest.mark.parametrize(
    ("encoding", "sent"),
    [
        ("GZip", gzip.compress(TEXT)),
        ("x-gzip", gzip.compress(TEXT[:STEP_BYTES]) + gzip.compress(TEXT[STEP_BYTES:])),
        ("deflate", zlib.compress(TEXT)),
    ],
    ids=["gzip", "two-members", "deflate"],
)
async def test_a_packed_body_is_unpacked_however_it_is_cut(configure, encoding, sent, piece_bytes):
    configure()
    assert await gather(encoding, sent, piece_bytes) == TEXT


@pytest.mark.parametrize(
    ("encoding", "sent", "status", "cause"),
    [
        ("gzip", gzip.compress(bytes(LIMIT + 1)), 413, f"{LIMIT} bytes"),
        ("gzip", gzip.compress(TEXT)[:-1], 400, "gzip"),
        ("gzip", b"{}", 400, "gzip"),
        ("gzip", gzip.compress(b"") * 2000, 400, "members"),
        ("zstd", b"{}", 415, "'zstd'"),
        ("gzip, gzip", b"{}", 415, "'gzip, gzip'"),
    ],
    ids=["bomb", "cut-short", "plain", "endless-members", "zstd", "twice"],
)
async def test_what_cannot_be_unpacked_is_refused_with_its_cause(configure, encoding, sent, status, cause):
    configure()
    with pytest.raises(ApiError) as raised:
        await gather(encoding, sent)
    assert (raised.value.status, cause in raised.value.message) == (status, True)


async def test_django_gets_a_packed_body_unpacked(gateway):
    packed = gzip.compress(json.dumps({"name": "robotics", "org": "north"}).encode())
    headers = {"content-encoding": "gzip", "content-type": "application/json"}
    reply = await gateway.post("/admin/teams", packed, key=MASTER_KEY, headers=headers)
    assert (reply.status, b"robotics" in reply.body) == (201, True), reply.body


async def test_another_servers_websocket_on_the_inference_api_gets_426():
    send = AsyncMock()
    scope = {"type": "websocket", "path": "/v1/responses", "extensions": {"websocket.http.response": {}}}
    await application(scope, AsyncMock(), send)
    assert send.call_args_list[0].args[0]["status"] == 426


async def test_many_packed_bodies_are_unpacked_a_few_steps_in_each_round_of_the_loop(configure):
    configure()
    packed, before = gzip.compress(bytes(4 * STEP_BYTES)), memory.account.used
    allotments = [memory.Allotment(memory.account, memory.holder_at(None)) for _ in range(10)]
    unpacking = asyncio.gather(*(ArrivingBody("", "gzip", 1 << 23, each).add(packed) for each in allotments))
    used = [before]
    while not unpacking.done():
        await asyncio.sleep(0)
        used.append(memory.account.used)
    assert [each.size for each in allotments] == [4 * STEP_BYTES] * 10
    assert max(b - a for a, b in itertools.pairwise(used)) < (bulk.each_round + 1) * STEP_BYTES
    for each in allotments:
        each.close()
