"""Leases and recovery, on a real Redis whose script reads a clock that the test moves."""

import asyncio
import time

import pytest

from proxy.errors import ApiError
from proxy.limits.counters import Hold
from proxy.limits.redis_counters import RedisCounters, arguments_of
from proxy.redis.client import RedisClient, wait_for_older_replicas
from tests.proxy.limits.test_counters import admission, cap, refuser
from tests.support.certificates import self_signed
from tests.support.clock import eventually
from tests.support.processes import free_port
from tests.support.redis import PASSWORD

REBUILDING = "the state in Redis is being rebuilt"


async def renew(client):
    client.renew()
    await client.ask("ping")


async def reopen(clients, clock):
    await eventually(lambda: all(client.problem() == REBUILDING for client in clients))
    for client in clients:
        await renew(client)
    clock.advance(1)
    for client in clients:
        await renew(client)


async def test_what_a_dead_replica_held_returns_when_its_lease_ends(join, clock, redis_server):
    alive, dead = await join(RedisCounters), await join(RedisCounters)
    await dead.admit(running := admission(max_inflight=1), [])
    dead.spend_provisionally("lost", [budget := cap(10)], 2)
    dead.spend_provisionally("stored", [budget], 3)
    dead.end_provisional("stored", is_stored=True)
    await dead.hold(running, [budget], 10)
    join.clients.pop()._task.cancel()
    for _ in range(5):
        assert await refuser(alive, admission(max_inflight=1)) == "max_inflight"
        clock.advance(1)
        await renew(join.clients[0])
    assert redis_server.held() == {}
    assert await refuser(alive, admission(max_inflight=1)) is None
    assert await alive.balances([budget]) == [(3, 0)]


@pytest.mark.parametrize("saved", [False, True], ids=["empty", "an old copy"])
async def test_lost_state_is_said_again_and_nothing_is_granted_meanwhile(join, clock, redis_server, saved):
    first, second = await join(RedisCounters), await join(RedisCounters)
    if saved:
        redis_server.client.save()
    clock.advance(1)
    for client in join.clients:
        await renew(client)
    await first.catch_up([(cap(10), 3)])
    first.spend_provisionally("line", [cap(10)], 2)
    await first.admit(running := admission(max_inflight=1), [])
    await first.hold(running, [cap(10)], 4)
    redis_server.stop()
    await eventually(lambda: not any(client.is_ready for client in join.clients))
    redis_server.start()
    clock.advance(0)
    await eventually(lambda: all(client.problem() == REBUILDING for client in join.clients))
    with pytest.raises(ApiError, match="redis_unavailable"):
        await second.admit(admission(), [])
    await reopen(join.clients, clock)
    assert await second.balances([cap(10)]) == [(5, 4)]
    assert await refuser(second, admission(max_inflight=1)) == "max_inflight"
    first.end_provisional("line", is_stored=True)
    await first.settle(running, 0, [], 0)
    assert redis_server.held() == {}


async def test_a_frozen_redis_refuses_and_keeps_nothing_of_what_it_was_sent(join, redis_server):
    live = await join(RedisCounters)
    await live.admit(ending := admission(max_inflight=2), [])
    redis_server.freeze()
    with pytest.raises(ApiError, match="redis_unavailable"):
        await live.admit(admission(max_inflight=2), [])
    assert join.clients[0].problem() == "Redis cannot be reached"
    await live.settle(ending, 0, [], 0)
    redis_server.thaw()
    await eventually(lambda: join.clients[0].is_ready)
    assert redis_server.held() == {}


async def test_a_request_that_leaves_before_the_answer_keeps_nothing(join, redis_server):
    live, leaving = await join(RedisCounters), admission(max_inflight=1)
    asking = asyncio.create_task(live.admit(leaving, []))
    await asyncio.sleep(0)
    asking.cancel()
    await live.settle(leaving, 0, [], 0)
    assert redis_server.held() == {}


async def test_no_request_can_overflow_a_count(join):
    live = await join(RedisCounters)
    await live.admit(huge := admission(10**30, tpm=10), [cap(10)])
    assert await live.hold(huge, [cap(10)], 10**30) is None
    await live.settle(huge, 0, [], 0)
    assert await live.balances([cap(10)]) == [(0, 0)]


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("redis://:wrong-{password}@127.0.0.1:{port}", "refuses the user name or the password"),
        ("redis://:{password}", "must hold a URL"),
        ("http://:{password}@127.0.0.1:{port}", "must hold a URL"),
    ],
)
async def test_a_bad_url_is_explained_and_never_logged(redis_server, configure, caplog, url, said):
    (redis_server.folder / "url").write_text(url.format(password=PASSWORD, port=redis_server.port))
    client = RedisClient(configure(redis_server.hcl))
    await client.start()
    await client.close()
    assert said in caplog.text
    assert PASSWORD not in caplog.text and "127.0.0.1" not in caplog.text


async def test_another_installation_is_refused_the_database_while_it_is_in_use(join, settings, caplog):
    await join(RedisCounters)
    settings.SECRET_KEY = "the-secret-key-of-another-installation"
    other = RedisClient(join.clients[0].config)
    await other.start()
    join.clients.append(other)
    assert "another secret key uses this database" in caplog.text
    await join.clients.pop(0).close()
    await eventually(lambda: other.is_ready or other.problem() == REBUILDING)


async def test_a_budget_that_gets_a_lost_ones_id_does_not_inherit_its_spend(join):
    counters, lost, new = await join(RedisCounters), cap(10), cap(10)
    lost.budget.scope, new.budget.scope = "team:nlp", "team:chem"
    await counters.catch_up([(lost, 7)])
    assert [balance.spent for balance in await counters.balances([lost, new])] == [7, 0]


async def test_a_hold_from_an_earlier_dispatch_neither_refuses_its_request_nor_stands_for_another(join):
    counters, request, spent = await join(RedisCounters), admission(), cap(5, 2)
    await counters.catch_up([(spent, 5)])
    await counters.redis.ask("hold", *arguments_of(Hold(request, [cap(10)], 10)))
    assert await counters.hold(request, [cap(10)], 10) is None
    assert (await counters.hold(request, [spent], 10)).cap == spent


@pytest.mark.parametrize(
    "leases",
    [
        pytest.param("llmflow:leases", marks=pytest.mark.long),
        pytest.param("llmflow:2:leases", marks=pytest.mark.long),
        "llmflow:3:leases",
    ],
)
async def test_a_replica_waits_while_one_of_an_earlier_version_runs(redis_server, configure, caplog, leases):
    redis_server.client.zadd(leases, {"an earlier replica": time.time() * 1000 + 600_000})
    client = RedisClient(config := configure(redis_server.hcl))
    await client.start()
    before_migrating = asyncio.create_task(asyncio.to_thread(wait_for_older_replicas, config))
    await eventually(lambda: caplog.text.count("a replica of an earlier version is running") == 2)
    assert not (client.is_ready or before_migrating.done())
    redis_server.client.zadd(leases, {"an earlier replica": 0})
    await before_migrating
    await eventually(lambda: client.is_ready)
    await client.close()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://", 'no Sentinel names a working master "main"'),
        ("unix:///redis.sock", "names a socket, but the Sentinels give a host and port"),
    ],
)
async def test_a_master_that_no_sentinel_names_is_explained(redis_server, configure, caplog, url, cause):
    (redis_server.folder / "url").write_text(url)
    sentinel = f'sentinel {{\nmaster = "main"\naddresses = ["127.0.0.1:{redis_server.port}"]\n}}'
    client = RedisClient(configure(f'redis {{\nurl_file = "{redis_server.folder / "url"}"\n{sentinel}\n}}'))
    await client.start()
    await client.close()
    assert cause in caplog.text


async def test_a_replica_works_over_tls_and_connects_again(redis_server, configure, tmp_path):
    pem = str(self_signed(tmp_path / "redis.pem"))
    tls = ["tls-cert-file", pem, "tls-key-file", pem, "tls-auth-clients", "no"]
    redis_server.client.config_set(*tls, "tls-port", port := free_port())
    url = f"rediss://:{PASSWORD}@localhost:{port}/0?ssl_ca_certs={pem}"
    (redis_server.folder / "url").write_text(url)
    client, heard = RedisClient(configure(redis_server.hcl)), []
    client.listeners["news"] = heard.append
    client.on_connect.append(lambda: client.post("publish", "news", "long " * 50_000))
    await client.start()
    await eventually(lambda: heard)
    redis_server.client.client_kill_filter(_type="pubsub")
    await eventually(lambda: heard == ["long " * 50_000] * 2 and client.is_ready)
    await client.close()
