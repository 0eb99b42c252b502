"""What a reload does to the servers, while one request runs and another waits."""

import pytest

from proxy import runtime
from tests.support.clock import eventually
from tests.support.configuration import model, pool, write_config
from tests.support.engine import never

ONE_SLOT = "max_active = 1"


@pytest.fixture
async def full(start_gateway, engine):
    gateway = await start_gateway(pool(), model(engine.url, upstream=ONE_SLOT))
    engine.reply = never()
    gateway.chat(), gateway.chat()
    await eventually(lambda: engine.running and gateway.metric("llmflow_queue_depth"))
    return gateway


@pytest.fixture
def reload(full, tmp_path):
    async def rewrite(*models):
        """Gives the number of waiters, and the slots in use on each server."""
        write_config(tmp_path, pool(), *models)
        await runtime.reload()
        (main,) = (await full.admin("GET", "fairshare")).json()["data"]
        return main["queued"], {server["name"]: server["inflight"] for server in main["servers"]}

    return rewrite


async def test_a_server_keeps_its_count_when_another_model_comes_to_name_it(reload, engine):
    models = model(engine.url, name="added"), model(engine.url, upstream=ONE_SLOT)
    assert await reload(*models) == (1, {"added/gpu1": 1})


async def test_a_new_address_under_an_old_name_is_an_empty_server(reload, start_engine):
    moved = await start_engine()
    await reload(model(moved.url, upstream=ONE_SLOT))
    await eventually(lambda: moved.received)


async def test_a_server_that_is_added_as_draining_gets_no_waiter(reload, engine, start_engine):
    staged = f'upstream "staged" {{\nbase_url = "{(await start_engine()).url}"\ndrain = true\n}}'
    chat = model(engine.url, upstream=ONE_SLOT, extra=staged)
    assert await reload(chat) == (1, {"chat/gpu1": 1, "chat/staged": 0})


async def test_an_added_llamacpp_is_not_flooded_before_it_tells_its_slots(full, reload, start_engine):
    added = await start_engine()
    added.props, added.reply = {"total_slots": 2}, never()
    for _ in range(4):
        full.chat()
    await eventually(lambda: full.metric("llmflow_queue_depth") == 5)
    await reload(model(added.url, engine="llamacpp"))
    await eventually(lambda: added.running >= 2)
    assert full.metric("llmflow_queue_depth") == 3
