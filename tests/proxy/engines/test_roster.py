"""Joined servers over time: leases, ends, outages, restarts, reloads and an admin's drain."""

import asyncio
import gc
import socket
import weakref
from datetime import timedelta

import pytest
import time_machine
from django.core.exceptions import PermissionDenied
from django.db import OperationalError
from django.utils import timezone

from accounts.actor import Actor
from fairshare.servers import ServerState
from llmflow.core.db.queries import DatabaseUnavailable, run_query
from proxy.engines import drains, leases
from proxy.engines.breaker import Cause
from proxy.gateway import Gateway
from proxy.models import Drain, JoinedServer
from tests.proxy.scheduling.test_starvation import text_of
from tests.support.clock import Clock, eventually
from tests.support.configuration import model
from tests.support.engine import DONE, after, delta, error, stream
from tests.support.joining import POOL, audited, delete, join, put
from tests.support.redis import redis_server  # noqa: F401
from tests.support.simulated import until_probed, words


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
async def gateway(start_gateway, joinable, clock):
    return await start_gateway(POOL, joinable(), clock=clock)


@pytest.fixture
async def url(new_engine):
    return (await new_engine()).url


async def names(harness):
    await harness.gateway.roster.refresh()
    return [server.name for server in harness.gateway.catalogue.servers.values()]


async def set_drained(harness, url, drained):
    await run_query(drains.set_drained, Actor.operator(), harness.gateway.catalogue.servers[url], drained)
    await eventually(lambda: harness.gateway.catalogue.servers[url].is_drained_by_admin == drained)


def in_hours(hours):
    return (timezone.now() + timedelta(hours=hours)).isoformat()


async def test_a_server_is_gone_a_lease_after_its_last_renewal(gateway, clock, url):
    await join(gateway, "a", url)
    clock.advance(29)
    await put(gateway, "a", url)
    clock.advance(29)
    assert await names(gateway) == ["chat/a"]
    clock.advance(1)
    assert await names(gateway) == []
    assert await audited() == [("server.joined", "chat/a"), ("server.expired", "chat/a")]


async def test_a_lease_that_was_renewed_at_the_last_moment_is_spared(gateway, url):
    await join(gateway, "a", url)
    seen = gateway.gateway.roster.expires_at(url)
    await put(gateway, "a", url)
    await run_query(leases.expire, {"a": seen})
    assert await names(gateway) == ["chat/a"]


@pytest.mark.parametrize("keeps", ["name", "address"])
async def test_a_requeued_job_joins_once_the_old_lease_has_run_out(gateway, clock, url, new_engine, keeps):
    await join(gateway, "a", url)
    name, url = ("a", (await new_engine()).url) if keeps == "name" else ("b", url)
    early = await put(gateway, name, url)
    assert (early.status, 1 <= int(early.headers["retry-after"]) <= 30) == (409, True)
    clock.advance(30)
    await join(gateway, name, url)
    assert (await gateway.chat()).status == 200
    assert (await gateway.record()).upstream == name


async def test_a_restart_gives_a_whole_lease_but_not_after_a_long_lapse(
    gateway, start_gateway, joinable, clock, url, new_engine
):
    await join(gateway, "recent", url)
    await join(gateway, "stale", (await new_engine()).url)
    for name, minutes in [("recent", 14), ("stale", 16)]:
        row, ago = JoinedServer.objects.filter(name=name), timezone.now() - timedelta(minutes=minutes)
        await run_query(lambda row=row, ago=ago: row.update(expires_at=ago))
    gateway = await start_gateway(POOL, joinable(), clock=clock)
    assert list(gateway.gateway.catalogue.servers) == [url]
    assert (await gateway.chat()).status == 200
    clock.advance(30)
    assert await names(gateway) == []


async def test_an_outage_of_the_database_costs_no_server_its_lease(gateway, clock, url, monkeypatch):
    await join(gateway, "a", url)

    def fail(*arguments):
        raise OperationalError("the database is down")

    with monkeypatch.context() as outage:
        for function in ("read", "renew"):
            outage.setattr(leases, function, fail)
        assert (await put(gateway, "a", url)).error["code"] == "database_unavailable"
        with pytest.raises(DatabaseUnavailable):
            await gateway.gateway.roster.refresh()
        clock.advance(100)
        assert list(gateway.gateway.catalogue.servers) == [url]
    assert await names(gateway) == ["chat/a"]
    clock.advance(30)
    assert await names(gateway) == []


async def test_without_redis_a_replica_finds_what_another_has_stored(start_gateway, joinable, url, clock):
    gateway = await start_gateway(POOL, joinable(), 'health { interval = "20ms" }', clock=clock)
    row = JoinedServer(name="a", model="chat", base_url=url, lease=30, expires_at=timezone.now())
    await run_query(row.save)
    await eventually(lambda: url in gateway.gateway.cluster.servers)
    await run_query(Drain(base_url=url).save)
    await eventually(lambda: gateway.gateway.cluster.servers[url].draining)


@pytest.mark.long
async def test_with_redis_a_replica_hears_at_once_and_capacity_follows_to_the_last_server(
    start_gateway,
    joinable,
    url,
    redis_server,  # noqa: F811
    tmp_path,
    monkeypatch,
):
    monkeypatch.setattr("proxy.engines.roster.MAX_READ_SECONDS", 3600)
    first = await start_gateway(redis_server.hcl, POOL, joinable(), 'health { interval = "1h" }')
    second = Gateway(first.gateway.config, tmp_path / "second")
    await second.start()
    drains.servers_changed.disconnect(second.roster._on_stored_change)

    def capacities():
        return [each.dispatcher.pools["main"].snapshot().capacity for each in (first.gateway, second)]

    try:
        await join(first, "a", url, lease="10m")
        await eventually(lambda: url in second.catalogue.servers and capacities() == [4, 4])
        await set_drained(first, url, True)
        await eventually(lambda: second.catalogue.servers[url].drain)
        await set_drained(first, url, False)
        await eventually(lambda: capacities() == [4, 4])
        await delete(first, "a")
        await eventually(lambda: not second.catalogue.servers and capacities() == [0, 0])
    finally:
        await second.stop()


async def test_a_server_is_drained_shortly_before_its_end_unless_that_is_put_off(gateway, url):
    await join(gateway, "a", url, ends_at=in_hours(1))
    with time_machine.travel(timezone.now() + timedelta(minutes=59, seconds=1)):
        await gateway.gateway.roster.drain_job.run_once()
        assert gateway.gateway.catalogue.servers[url].drain_cause == "ends_at"
        assert (await gateway.chat()).status == 503
        assert not (await put(gateway, "a", url, ends_at=in_hours(1))).json()["draining"]
        assert (await gateway.chat()).status == 200


@pytest.mark.parametrize("how", ["ends", "dies"])
@pytest.mark.parametrize("shared", [False, pytest.param(True, marks=pytest.mark.long)])
async def test_a_stream_on_the_last_server_goes_on_on_one_that_joins_later(
    start_gateway, joinable, start_simulated, how, shared, request
):
    redis = request.getfixturevalue("redis_server").hcl if shared else ""
    gateway = await start_gateway(redis, 'pool "main" { max_pause = "1h" }', joinable())
    first, second = await start_simulated(allowance=3), await start_simulated()
    await join(gateway, "first", first.url, lease="10m")
    await until_probed(gateway)
    reply = gateway.chat(stream=True)
    await reply.until(b"w3")
    if how == "ends":
        assert (await put(gateway, "first", first.url, lease="10m", ends_at=in_hours(0.01))).json()["running"]
    else:
        await first.kill()
        await delete(gateway, "first")
        await eventually(lambda: gateway.metric("llmflow_queue_paused") == 1)
    await join(gateway, "second", second.url, lease="10m")
    assert text_of(await reply) == words(20)
    assert [generation.resumed_at for generation in second.generations] == [3]


@pytest.mark.parametrize(("health", "ran_on"), [(200, "lost"), (503, "other")])
async def test_a_request_leaves_a_server_whose_lease_ran_out_only_if_its_checks_fail_too(
    start_gateway, joinable, clock, new_engine, url, health, ran_on
):
    gateway = await start_gateway(POOL, joinable(), 'health { interval = "1h" }', clock=clock)
    lost, gate = await new_engine(), asyncio.Event()
    lost.reply = after(gate)
    await join(gateway, "lost", lost.url)
    reply = gateway.chat()
    await eventually(lambda: lost.running)
    await join(gateway, "other", url, lease="10m")
    lost.health_status = health
    await gateway.gateway.cluster.servers[lost.url].check()
    clock.advance(30)
    assert await names(gateway) == ["chat/other"]
    gate.set()
    assert ((await reply).status, (await gateway.record()).upstream) == (200, ran_on)


async def test_an_engine_that_leaves_as_it_stops_may_finish_its_streams(gateway, new_engine):
    engine, begun, gate = await new_engine(), asyncio.Event(), asyncio.Event()
    engine.reply = stream(delta("one "), begun, delta("two "), gate, delta("three", finish="stop"), DONE)
    await join(gateway, "a", engine.url)
    reply = gateway.chat(stream=True)
    await reply.until(b"one ")
    begun.set()
    await reply.until(b"two ")
    engine.health_status = 503
    await gateway.gateway.cluster.servers[engine.url].check()
    await delete(gateway, "a")
    gate.set()
    assert text_of(await reply) == "one two three"


async def test_a_stream_moves_from_a_silent_server_when_its_lease_runs_out(gateway, clock, start_simulated):
    silent, other = await start_simulated(allowance=3), await start_simulated()
    await join(gateway, "silent", silent.url)
    await until_probed(gateway)
    reply = gateway.chat(stream=True)
    await reply.until(b"w3")
    await join(gateway, "other", other.url, lease="10m")
    await until_probed(gateway)
    clock.advance(30)
    assert await names(gateway) == ["chat/other"]
    assert text_of(await reply) == words(20)


async def test_a_paused_stream_waits_no_longer_than_max_pause(gateway, clock, start_simulated):
    engine = await start_simulated(allowance=3)
    await join(gateway, "a", engine.url)
    await until_probed(gateway)
    reply = gateway.chat(stream=True)
    await reply.until(b"w3")
    await delete(gateway, "a")
    await engine.kill()
    await eventually(lambda: gateway.metric("llmflow_queue_paused") == 1)
    clock.advance(30)
    gateway.gateway.dispatcher.pools["main"].tick()
    assert (await reply).error["code"] == "no_healthy_upstream"


@pytest.mark.parametrize("listing", [[], [{"id": "another"}]])
async def test_a_server_gets_work_only_while_it_lists_its_model(gateway, new_engine, listing):
    engine = await new_engine()
    right, engine.models = engine.models, listing
    await put(gateway, "a", engine.url)
    for engine.models, status in [(listing, 503), (right, 200), (listing, 503)]:
        await eventually(lambda: gateway.gateway.cluster.servers[engine.url].was_reached)
        await gateway.gateway.cluster.servers[engine.url].check()
        assert (await gateway.chat()).status == status
    assert len(engine.received) == 1


async def test_the_list_of_a_joined_server_takes_no_other_out_of_service(start_gateway, joinable, new_engine):
    declared = await new_engine()
    declared.models = [{"id": "weights.gguf"}]
    gateway = await start_gateway(POOL, joinable(declared.url))
    await join(gateway, "a", (await new_engine()).url)
    assert gateway.gateway.cluster.servers[declared.url].breaker.cause is not Cause.WRONG_MODEL


async def test_a_name_that_comes_to_mean_another_address_is_not_followed(
    start_gateway, joinable, new_engine, monkeypatch
):
    engine, meaning = await new_engine(), ["127.0.0.2"]

    async def look_up(host, port, **options):
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, 0)) for address in meaning]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", look_up)
    gateway = await start_gateway(POOL, joinable(networks=["127.0.0.2"]))
    url = f"http://node.example:{engine.port}"
    assert (await put(gateway, "a", url, client="127.0.0.2")).status == 201
    meaning.insert(0, "127.0.0.1")
    server = gateway.gateway.cluster.servers[url]
    assert await server.health.passes_check() is False
    meaning.pop()
    with pytest.raises(OSError, match=r"outside join\.networks"):
        await server.client.ask("/v1/models", server.key)
    assert (await gateway.chat()).status == 503


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_a_reload_that_narrows_the_networks_ends_all_connections(
    gateway, joinable, configure, new_engine, host
):
    engine = await new_engine()
    await join(gateway, "a", url := f"http://{host}:{engine.port}")
    assert (await gateway.chat()).status == 200
    await gateway.gateway.reload(configure(POOL, joinable(networks=["127.0.0.2"]), "retries = 0"))
    assert (await gateway.chat()).status in (502, 503)
    assert len(engine.received) == 1
    assert (await put(gateway, "a", url)).status == 403


async def test_a_reload_that_removes_the_block_drops_its_servers(gateway, configure, clock, url, engine):
    await join(gateway, "a", url)
    await gateway.gateway.reload(configure(POOL, model(engine.url)))
    assert list(gateway.gateway.catalogue.servers) == [engine.url]
    assert (await put(gateway, "a", url)).status == 403
    clock.advance(30)
    await gateway.gateway.roster.refresh()
    assert await run_query(leases.read) == {}


async def test_a_renamed_model_keeps_its_servers(gateway, joinable, configure, url):
    await join(gateway, "a", url)
    token = await run_query((gateway.gateway.config.path.parent / "chat.token").read_text)
    await gateway.gateway.reload(
        configure(POOL, joinable(name="new", extra='aliases = ["chat"]', token=token))
    )
    assert await names(gateway) == ["new/a"]
    assert (await gateway.chat(model="new")).status == 200
    assert [(await put(gateway, "a", url, model=name)).status for name in ("chat", "new")] == [200, 200]


async def test_the_rename_of_a_pool_refuses_nobody_who_waits(gateway, joinable, configure, new_engine):
    engine, gate = await new_engine(), asyncio.Event()
    engine.reply = after(gate)
    await join(gateway, "a", engine.url, max_active=1)
    replies = [gateway.chat(), gateway.chat()]
    await eventually(lambda: engine.running and gateway.metric("llmflow_queue_depth") == 1)
    renamed = 'pool "gpu" { renamed_from = "main" }', joinable().replace('"main"', '"gpu"')
    await gateway.gateway.reload(configure(*renamed))
    gate.set()
    assert [(await reply).status for reply in replies] == [200, 200]


async def test_servers_that_come_and_go_leave_nothing_behind_and_disturb_no_other(gateway, url, new_engine):
    await join(gateway, "steady", url)
    cluster, engine = gateway.gateway.cluster, await new_engine()
    engine.reply = error(500)
    check, jobs, clients = cluster.servers[url].check_job, set(gateway.gateway.jobs._tasks), []
    for number in range(3):
        await join(gateway, f"job-{number}", engine.url)
        clients.append(weakref.ref(cluster.servers[engine.url].client))
        while len(engine.received) <= number:
            # New conversations, since a known one returns to its server.
            await asyncio.gather(
                *(gateway.chat(prompt_cache_key=f"{len(gateway.replies)}") for _ in range(2))
            )
        await delete(gateway, f"job-{number}")
    assert cluster.servers[url].check_job is check
    assert set(gateway.gateway.jobs._tasks) == jobs
    labels = [each.labels for family in gateway.gateway.registry.collect() for each in family.samples]
    assert {each["upstream"] for each in labels if "upstream" in each} == {"steady", "(joined)"}
    gateway.replies.clear()
    await eventually(lambda: gc.collect() >= 0 and not any(client() for client in clients))


async def test_an_admins_drain_outlasts_renewals_and_restarts_until_it_is_undone(
    start_gateway, joinable, url, new_engine
):
    parts = POOL, joinable(declared := (await new_engine()).url)
    gateway = await start_gateway(*parts)
    await join(gateway, "a", url, lease="10m")
    for each in (url, declared, declared):
        await set_drained(gateway, each, True)
    assert (await put(gateway, "a", url, lease="10m")).json()["drain_cause"] == "admin"
    gateway = await start_gateway(*parts)
    assert (await gateway.chat()).status == 503
    await set_drained(gateway, url, False)
    assert (await gateway.chat()).status == 200
    assert (await audited())[1:] == [
        ("server.drained", "chat/a"),
        ("server.drained", "chat/gpu1"),
        ("server.undrained", "chat/a"),
    ]
    nobody = Actor(frozenset(), None, "ann", None, "api", "")
    with pytest.raises(PermissionDenied):
        await run_query(drains.set_drained, nobody, gateway.gateway.catalogue.servers[url], True)


async def test_a_drain_holds_for_a_late_renewal_but_not_for_a_requeued_job(gateway, clock, url):
    await join(gateway, "a", url, ends_at=(end := in_hours(5)))
    await set_drained(gateway, url, True)
    for ends_at, cause in [(end, "admin"), (in_hours(6), None)]:
        clock.advance(30)
        assert await names(gateway) == []
        assert (await put(gateway, "a", url, ends_at=ends_at)).json()["drain_cause"] == cause
    await eventually(lambda: gateway.gateway.cluster.servers[url].state is ServerState.UP)


async def test_the_drain_of_a_server_that_was_lost_is_forgotten_after_an_hour(gateway, clock, url):
    await join(gateway, "a", url)
    await set_drained(gateway, url, True)
    clock.advance(30)
    await gateway.gateway.roster.refresh()
    assert list(await run_query(drains.read)) == [url]
    with time_machine.travel(timezone.now() + timedelta(minutes=61)):
        await gateway.gateway.roster.refresh()
    assert await run_query(drains.read) == {}
