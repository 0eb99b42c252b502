"""PUT and DELETE /admin/servers/{name}."""

import asyncio
import time
from datetime import UTC, datetime

import pytest

from accounts.models import AuditEntry
from llmflow.core.db.queries import run_query
from proxy.engines import leases
from tests.support.clock import eventually
from tests.support.configuration import ENGINE_KEY, MASTER_KEY, model
from tests.support.engine import after
from tests.support.joining import POOL, audited, delete, join, put, token_of


@pytest.fixture
async def gateway(start_gateway, joinable):
    return await start_gateway(POOL, joinable())


async def test_a_server_joins_a_gateway_that_had_none_serves_and_leaves(gateway, new_engine):
    engine = await new_engine()
    refused = await gateway.chat()
    assert (refused.status, refused.error["code"]) == (503, "no_healthy_upstream")
    assert "No server is running this model" in refused.error["message"]
    assert refused.headers["retry-after"]

    await join(gateway, "job-1", engine.url)
    assert (await gateway.chat()).status == 200
    assert engine.received[0].headers["authorization"] == f"Bearer {ENGINE_KEY}"
    assert gateway.metric("llmflow_upstream_healthy", upstream="job-1") == 1
    assert gateway.metric("llmflow_pool_capacity") == 4

    renewal = await put(gateway, "job-1", f"{engine.url}/v1", max_active=2, lease="1m")
    assert (renewal.status, renewal.json()["lease"], renewal.json()["draining"]) == (200, 60, False)
    assert gateway.gateway.catalogue.servers[engine.url].max_active == 2

    assert [(await delete(gateway, "job-1")).status for _ in range(2)] == [204, 204]
    assert (await gateway.chat()).status == 503
    assert gateway.metric("llmflow_pool_capacity") == 0
    assert await audited() == [("server.joined", "chat/job-1"), ("server.left", "chat/job-1")]


async def test_a_renewal_that_says_nothing_new_leaves_the_catalogue_alone(gateway, new_engine):
    engine = await new_engine()
    first = await join(gateway, "job-1", engine.url)
    catalogue = gateway.gateway.catalogue
    second = await put(gateway, "job-1", engine.url)
    await gateway.gateway.roster.refresh()
    assert gateway.gateway.catalogue is catalogue
    assert second.json()["expires_at"] > first.json()["expires_at"]
    assert gateway.gateway.roster.expires_at(engine.url).isoformat() == second.json()["expires_at"]


async def test_a_wrong_join_gets_a_clear_refusal_and_changes_nothing(start_gateway, joinable, new_engine):
    declared, joined, others, free = [await new_engine() for _ in range(4)]
    gateway = await start_gateway(
        POOL,
        f'listen = "0.0.0.0:{(own := await new_engine()).port}"',
        joinable(declared.url, networks=["127.0.0.1"], rules="max_servers = 2"),
        joinable(name="other", networks=["127.0.0.0/8"]),
    )
    await join(gateway, "job-1", joined.url)
    await join(gateway, "job-2", others.url, model="other", key=token_of("other"))
    before = await run_query(leases.read), await audited()

    def by_name(engine):
        return f"http://localhost:{engine.port}"

    cases = [
        ({"client": "192.0.2.1"}, 403, "No model has a join block whose networks hold your address"),
        ({"client": "127.0.0.2"}, 403, "Your address, 127.0.0.2, is outside"),
        ({"url": f"http://127.0.0.2:{free.port}"}, 403, "base_url is outside"),
        ({"url": f"http://[::ffff:127.0.0.2]:{free.port}"}, 403, "base_url is outside"),
        ({"url": f"http://2130706434:{free.port}"}, 403, "base_url is outside"),
        ({"url": f"http://0.0.0.0:{free.port}"}, 400, "not 0.0.0.0"),
        ({"url": own.url}, 400, "the gateway's own address"),
        ({"key": MASTER_KEY}, 401, "no model's join token"),
        ({"key": gateway.key}, 401, "no model's join token"),
        ({"model": "other"}, 403, 'for the model "chat"'),
        ({"model": "unknown"}, 403, 'for the model "chat"'),
        ({"name": "job-1"}, 409, "Another server has this name"),
        ({"name": "job-2", "url": others.url}, 409, "Another server has this name"),
        ({"name": "gpu1"}, 409, "configuration file has this name"),
        ({"url": joined.url}, 409, "Another server has this address"),
        ({"url": by_name(joined)}, 409, "Another server has this address"),
        ({"url": others.url}, 409, "Another server has this address"),
        ({"url": declared.url}, 409, "configuration file has this address"),
        ({"url": by_name(declared)}, 409, "configuration file has this address"),
        ({"url": f"http://ann:hunter2@127.0.0.1:{free.port}"}, 400, "must not hold credentials"),
        ({"url": f"{free.url}?key=hunter2"}, 400, "no query"),
        ({"url": f"127.0.0.1:{free.port}"}, 400, "http:// or https://"),
        ({"url": f"{free.url}/{'x' * 300}"}, 400, "at most 300"),
        ({"url": None}, 400, "base_url is required"),
        ({"name": "a b"}, 400, "name must be"),
        ({"lease": "11m"}, 400, "lease must be from"),
        ({"lease": "soon"}, 400, "lease must be a duration"),
        ({"max_active": 0}, 400, "max_active must be"),
        ({"max_active": True}, 400, "max_active must be"),
        ({"ends_at": "2031-01-01T10:00:00"}, 400, "with Z or its offset"),
        ({"ends_at": 1000}, 400, "has passed"),
        ({"drain": "soon"}, 400, "true or false"),
        ({"leese": "30s"}, 400, 'did you mean "lease"?'),
        ({"model": "x" * 5000}, 413, "4096 bytes"),
    ]
    for change, status, words in cases:
        reply = await put(gateway, **{"name": "new", "url": free.url} | change)
        assert (reply.status, words in reply.error["message"]) == (status, True), (change, reply.body)
        assert b"hunter2" not in reply.body
    assert (await delete(gateway, "job-2")).status == 403
    assert (await delete(gateway, "gpu1")).status == 409
    assert (await run_query(leases.read), await audited()) == before
    assert len(gateway.gateway.catalogue.servers) == 3


async def test_of_a_crowd_no_more_than_max_servers_join(start_gateway, joinable, new_engine):
    gateway, engine = await start_gateway(POOL, joinable(rules="max_servers = 2")), await new_engine()
    replies = await asyncio.gather(*(put(gateway, f"job-{n}", f"{engine.url}/{n}") for n in range(5)))
    assert sorted(reply.status for reply in replies) == [201, 201, 409, 409, 409]
    assert {reply.error["code"] for reply in replies if reply.status == 409} == {"too_many_servers"}
    assert len(gateway.gateway.catalogue.servers) == 2


async def test_the_token_opens_no_other_route(gateway):
    for path in ("/admin/whoami", "/admin/fairshare", "/admin/keys", "/v1/models"):
        assert (await gateway.get(path, key=token_of("chat"))).status == 401


async def test_guesses_are_limited_and_the_right_token_still_works(start_gateway, joinable, new_engine):
    gateway = await start_gateway(POOL, joinable(), "auth_failures_per_minute = 2")
    url = (await new_engine()).url
    assert [(await put(gateway, "a", url, key=f"guess-{n}")).status for n in range(3)] == [401, 401, 429]
    assert (await put(gateway, "a", url)).status == 201


async def test_a_token_that_is_replaced_ends_at_once(gateway, tmp_path, new_engine):
    url = (await new_engine()).url
    (tmp_path / "chat.token").write_text(token_of("new"))
    assert (await put(gateway, "a", url)).status == 401
    (tmp_path / "chat.token").write_text("short")
    assert (await put(gateway, "a", url, key="short")).error["code"] == "secret_unavailable"


async def test_compute_nodes_may_join_though_the_admin_api_bars_them(start_gateway, joinable, new_engine):
    gateway = await start_gateway(POOL, joinable(), 'routes {\nadmin { allow = ["192.0.2.0/24"] }\n}')
    assert (await gateway.admin("GET", "whoami")).status == 403
    await join(gateway, "a", (await new_engine()).url)


async def test_fields_may_be_written_as_a_shell_script_would(gateway, new_engine):
    url, end = (await new_engine()).url, int(time.time()) + 3600
    moment = datetime.fromtimestamp(end, UTC).isoformat()
    for ends_at, expected in [(end, moment), (str(end), moment), (moment, moment), ("", None)]:
        reply = await put(gateway, "a", url, ends_at=ends_at, lease=45, max_active="8", drain="false")
        assert (reply.json()["ends_at"], reply.json()["lease"]) == (expected, 45)


async def test_a_job_that_ends_late_cannot_remove_the_one_that_has_its_name(gateway, new_engine):
    old, new = await new_engine(), await new_engine()
    await join(gateway, "job-1", new.url)
    assert (await delete(gateway, f"job-1?base_url={old.url}")).status == 204
    assert list(gateway.gateway.catalogue.servers) == [new.url]
    await delete(gateway, f"job-1?base_url={new.url}/v1")
    assert not gateway.gateway.catalogue.servers


async def test_a_draining_server_hears_when_it_runs_nothing(gateway, new_engine):
    engine, gate = await new_engine(), asyncio.Event()
    engine.reply = after(gate)
    await join(gateway, "a", engine.url)
    running = gateway.chat()
    await eventually(lambda: engine.running)

    async def drain():
        answer = (await put(gateway, "a", engine.url, drain=True)).json()
        return answer["drain_cause"], answer["running"], answer["drained"]

    assert await drain() == ("server", 1, False)
    assert (await gateway.chat()).status == 503
    gate.set()
    assert (await running).status == 200
    assert await drain() == ("server", 0, True)
    await put(gateway, "a", engine.url)
    assert (await gateway.chat()).status == 200


async def test_a_change_to_who_may_join_is_audited_for_gateway_admins_alone(gateway, joinable, configure):
    await gateway.gateway.reload(configure(POOL, joinable(networks=["127.0.0.1"])))
    entry = await run_query(lambda: AuditEntry.objects.get(action="model.upstreams_changed"))
    assert (entry.before, entry.org) == ({"join_networks": ["127.0.0.0/8"]}, "")
    assert entry.after == {"join_networks": ["127.0.0.1/32"]}


async def test_a_reload_may_open_a_model_to_joins_and_state_a_first_audio_price(
    start_gateway, joinable, configure, engine, new_engine
):
    gateway = await start_gateway(POOL, model(engine.url))
    priced = joinable(engine.url).replace("cost {", "cost {\naudio_per_minute = 1")
    await gateway.gateway.reload(configure(POOL, priced))
    await join(gateway, "a", (await new_engine()).url)
    entry = await run_query(lambda: AuditEntry.objects.get(action="model.price_changed"))
    assert (entry.before, entry.after) == ({"audio_per_minute": None}, {"audio_per_minute": "1"})
