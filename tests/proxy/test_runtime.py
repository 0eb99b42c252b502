"""Reloading the configuration under running and waiting requests."""

import asyncio

import pytest

from accounts.models import RoleBinding
from llmflow.core import config
from llmflow.core.db.queries import run_query
from proxy import runtime
from tests.support.clock import eventually
from tests.support.configuration import BASE, MASTER_KEY, model, pool, write_config
from tests.support.engine import DONE, after, delta, stream


@pytest.fixture
def reload(tmp_path):
    async def rewrite(*parts, **options):
        write_config(tmp_path, *parts, **options)
        await runtime.reload()

    return rewrite


async def test_a_stream_outlives_its_pool_and_model_and_is_recorded(gateway, engine, start_engine, reload):
    engine.reply = stream(delta("a"), gate := asyncio.Event(), delta("b", finish="stop"), DONE)
    running = gateway.chat(stream=True)
    await running.until(b"data:")
    await reload(pool("other"), model((await start_engine()).url, name="new", pool="other"))
    assert ((await gateway.chat()).status, (await gateway.chat(model="new")).status) == (404, 200)
    gate.set()
    assert (await running).events[-1] == "[DONE]"
    assert [record.outcome for record in await gateway.records()] == ["refused", "completed", "completed"]


async def test_a_waiting_request_moves_from_a_drained_server_to_a_new_one(
    start_gateway, engine, start_engine, reload
):
    gateway = await start_gateway(pool(), model(engine.url, upstream="max_active = 1"))
    engine.reply, added = after(gate := asyncio.Event()), await start_engine()
    running, waiting = gateway.chat(), gateway.chat()
    await eventually(lambda: engine.running and gateway.metric("llmflow_queue_depth"))
    second = f'upstream "added" {{ base_url = "{added.url}" }}'
    await reload(
        pool(),
        model(engine.url, upstream="max_active = 1\ndrain = true").replace("cost {", f"{second}\ncost {{"),
    )
    assert (await waiting).status == 200
    gate.set()
    assert (await running).status == 200
    await gateway.chat()
    assert (len(engine.received), len(added.received)) == (1, 2)


async def test_shares_teams_and_secrets_are_taken_up(gateway, engine, reload, tmp_path):
    (tmp_path / "rotated.key").write_text("rotated")
    swapped = BASE.replace("0.75", "0.5").replace("0.25", "0.5").replace("vision", "robotics")
    await reload(pool(), model(engine.url, upstream='key_file = "rotated.key"'), base=swapped)
    assert (await gateway.chat(key=await gateway.new_key("robotics"))).status == 200
    assert engine.received[0].headers["authorization"] == "Bearer rotated"
    assert gateway.metric("llmflow_reserved", org="south") == 2


@pytest.mark.parametrize("mistake", ["retrys = 1", 'metrics_token_file = "absent"'])
async def test_an_invalid_file_is_reported_and_the_old_one_stays(gateway, reload, caplog, mistake):
    await reload(mistake)
    assert "not reloaded" in caplog.text
    assert "gateway.hcl:" in caplog.text
    assert (await gateway.chat()).status == 200


async def test_a_change_that_needs_a_restart_is_named_and_left(gateway, engine, reload, caplog):
    await reload('listen = "127.0.0.1:9"', "retries = 0", pool(), model(engine.url))
    assert "need a restart: listen" in caplog.text
    assert (gateway.gateway.config.listen.port, gateway.gateway.config.retries) == (8080, 0)


async def test_a_longer_retention_acts_without_a_restart(start_gateway, reload, caplog):
    await start_gateway('store { retention = "1h" }')
    await reload('store { retention = "2h" }')
    assert (config.current().store.retention, "need a restart" in caplog.text) == (7200, False)
    await reload("store { batch_size = 7 }")
    assert (config.current().store.retention, config.current().store.batch_size) == (None, 500)


async def test_provisioned_roles_follow_the_file_at_a_reload_and_at_start_up(start_gateway, reload):
    def scim(team):
        return f'scim {{\ntoken_file = "master.key"\ngroup "Lab" {{ team = "{team}" }}\n}}'

    async def teams():
        return await run_query(lambda: list(RoleBinding.objects.values_list("team__name", flat=True)))

    gateway = await start_gateway(scim("nlp"))
    core, options = "urn:ietf:params:scim:schemas:core:2.0", {"key": MASTER_KEY}
    user = await gateway.post(
        "/scim/v2/Users", {"schemas": [f"{core}:User"], "userName": "member"}, **options
    )
    group = {"schemas": [f"{core}:Group"], "displayName": "Lab", "members": [{"value": user.json()["id"]}]}
    await gateway.post("/scim/v2/Groups", group, **options)
    await reload(scim("vision"))
    assert await teams() == ["vision"]

    await runtime.stop()
    config.activate(config.loads(BASE + scim("chem"), config.current().path))
    await runtime.start()
    assert await teams() == ["chem"]
