"""What a reload does to a request that is waiting behind another."""

import asyncio

import pytest

from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.engine import after

PICTURE = {"type": "image_url", "image_url": {"url": "https://media.example/a.png"}, "uuid": "mine"}
WITH_PICTURE = [{"role": "user", "content": [PICTURE]}]


@pytest.fixture
def chat(engine):
    return lambda extra="", **options: model(engine.url, upstream="max_active = 1", extra=extra, **options)


@pytest.fixture
def across(start_gateway, engine, configure):
    async def reload_while_waiting(before, then, **fields):
        gateway = await start_gateway(*before)
        engine.reply = after(gate := asyncio.Event())
        gateway.chat()
        await eventually(lambda: engine.running)
        waiter = gateway.chat(**fields)
        await eventually(lambda: gateway.metric("llmflow_queue_depth"))
        await gateway.gateway.reload(configure(*then))
        gate.set()
        return gateway, await waiter

    return reload_while_waiting


async def test_it_gets_the_new_served_name_limit_salt_and_price(across, chat, engine):
    before = chat('shared_cache = true\nmedia_hosts = ["media.example"]')
    then = chat('max_output_tokens = 5\nmedia_hosts = ["media.example"]').replace("smollm2", "newer")
    gateway, reply = await across(
        [pool(), before],
        [pool(), then.replace("output_per_mtok = 10", "output_per_mtok = 20")],
        messages=WITH_PICTURE,
        cache_prompt=True,
        stream=True,
    )
    costs = {record.id: record.cost for record in await gateway.records()}
    assert (costs[reply.headers["x-request-id"]], b"usage" in reply.body) == (70_000, False)
    await gateway.chat(messages=WITH_PICTURE, cache_prompt=True, stream=True)
    _, waited, fresh = (received.body for received in engine.received)
    assert waited == fresh
    assert (waited["model"], waited["max_tokens"], waited["cache_prompt"]) == ("newer", 5, False)


async def test_a_media_host_that_is_no_longer_listed_is_not_fetched_from(across, chat, engine):
    before = [pool(), chat('media_hosts = ["media.example"]')]
    _, reply = await across(before, [pool(), chat()], messages=WITH_PICTURE)
    assert (reply.status, len(engine.received)) == (400, 1)


async def test_a_model_that_was_removed_is_not_found(across, chat, engine):
    then = [pool(), chat(name="other"), 'removed { models = ["chat"] }']
    _, reply = await across([pool(), chat()], then)
    assert (reply.error["code"], len(engine.received)) == ("model_not_found", 1)


@pytest.mark.parametrize("change", ["renamed", "moved", "pool renamed"])
async def test_it_follows_its_model(across, chat, change):
    then, where = {
        "renamed": ([pool(), chat('aliases = ["chat"]', name="new")], ("new", "main")),
        "moved": ([pool(), pool("far"), chat(pool="far")], ("chat", "far")),
        "pool renamed": ([pool("far", extra='renamed_from = "main"'), chat(pool="far")], ("chat", "far")),
    }[change]
    gateway, reply = await across([pool(), chat()], then)
    (record,) = [row for row in await gateway.records() if row.id == reply.headers["x-request-id"]]
    assert (reply.status, reply.json()["model"], (record.model, record.pool)) == (200, "chat", where)


async def test_a_bound_that_was_lowered_holds_for_it(across, chat, engine):
    _, reply = await across([pool(), chat()], [pool(), chat("max_logprobs = 2")], top_logprobs=5)
    assert (reply.status, reply.error["param"], len(engine.received)) == (400, "top_logprobs", 1)
