"""Two `serve` processes on one PostgreSQL and one Redis. North owns three quarters of the pool."""

import asyncio
import contextlib
import itertools
import os
import signal
import sys
import time
from collections import Counter

import httpx
import pytest

from tests.support.clock import eventually
from tests.support.configuration import model, pool, write_config
from tests.support.engine import DONE, FakeEngine, after, answer, delta, stream, usage
from tests.support.load import route_to
from tests.support.processes import free_port
from tests.support.redis import PASSWORD, running_redis
from tests.support.serve import manage, serving
from tests.support.slots import Slots

pytestmark = pytest.mark.long

# Of the engine's usual answer, in GPU-hours.
COST = 0.00004
REPLICA = [sys.executable, "-m", "tests.e2e.patient_replica"]


class Cluster:
    def __init__(self, folder, database, redis):
        self.redis, self.engine_port = redis, free_port()
        (folder / "dsn").write_text(database)
        (folder / "secret.key").write_text("test-secret-key-0123456789abcdefghijk")
        self._common = f"""
            secret_key_file = "{folder / "secret.key"}"
            key_cache_ttl   = "1h"
            budget_refresh  = "1h"
            auth_failures_per_minute = 10
            store {{
              kind     = "postgres"
              dsn_file = "{folder / "dsn"}"
            }}
            health {{ interval = "1h" }}
            {redis.hcl}
        """

    def parts(self, slots=16, reclaim_after="1h"):
        return (
            self._common,
            pool(capacity=slots, extra=f'reclaim_after = "{reclaim_after}"'),
            model(f"http://127.0.0.1:{self.engine_port}", upstream=f"max_active = {slots}"),
        )

    async def reload(self, **settings):
        for replica in self.replicas:
            write_config(replica.config_path.parent, 'listen = "127.0.0.1:0"', *self.parts(**settings))
            size = len(replica.log.read_text())
            replica.process.send_signal(signal.SIGHUP)
            await eventually(lambda log=replica.log, size=size: "reloaded" in log.read_text()[size:])

    def new_key(self, team="nlp", **fields):
        return self.replicas[0].admin("POST", "keys", {"team": team, **fields}).raise_for_status().json()

    def budget(self, key, amount):
        budget = {"kind": "key", "name": key["id"], "period": "month", "max_cost": amount}
        self.replicas[0].admin("PUT", "budgets", budget).raise_for_status()

    def health(self):
        return [
            httpx.get(f"{replica.url}/healthz", trust_env=False, timeout=60).json()
            for replica in self.replicas
        ]

    def is_well(self):
        return self.health() == [{"status": "ok"}] * 2


@pytest.fixture(scope="module")
def started(postgres, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    with running_redis(folder / "redis") as redis, contextlib.ExitStack() as stack:
        cluster = Cluster(folder, postgres.new_database(), redis)
        cluster.replicas = [
            stack.enter_context(serving(folder / name, *cluster.parts(), command=REPLICA)) for name in "ab"
        ]
        yield cluster


@pytest.fixture
async def cluster(started):
    """Its `a` and `b` are routes through each replica, for the users in its `keys`."""
    started.engine, started.keys = await FakeEngine().start(started.engine_port), {}
    await eventually(started.is_well)
    await started.reload()
    first, second = (route_to(replica.url, "chat", started.keys) for replica in started.replicas)
    async with first as started.a, second as started.b:
        yield started
    await started.engine.stop()
    await eventually(lambda: started.redis.held() == {})


def add_user(cluster, name, team="nlp", **fields):
    key = cluster.new_key(team, **fields)
    cluster.keys[name] = key["key"]
    return key


def send_to_both(cluster, user, count, **fields):
    return [route.send(user, **fields) for _ in range(count // 2) for route in (cluster.a, cluster.b)]


async def statuses(requests):
    return Counter(result.status for result in await asyncio.gather(*requests))


async def answers_with(route, user, status):
    return (await route.send(user)).status == status


async def test_a_key_with_20_rpm_gets_20_of_100_simultaneous_requests(cluster):
    add_user(cluster, "user", rpm=20)
    began = time.monotonic()
    counted = await statuses(send_to_both(cluster, "user", 100))
    # One more is due every 3 s, which only a slow machine reaches.
    assert 20 <= counted[200] <= 20 + (time.monotonic() - began) // 3
    assert counted[200] + counted[429] == 100


async def test_max_inflight_holds_over_both_and_aborted_streams_give_their_places_back(cluster):
    add_user(cluster, "user", max_inflight=2)
    cluster.engine.reply = stream(delta("a"), asyncio.Event())
    requests = send_to_both(cluster, "user", 10, stream=True)
    await eventually(lambda: sum(request.done() for request in requests) == 8 and cluster.engine.running == 2)
    assert await statuses(request for request in requests if request.done()) == {429: 8}
    for request in requests:
        request.cancel()
    await eventually(lambda: not cluster.redis.held() and not cluster.engine.running)
    cluster.engine.reply = answer()
    assert await statuses(send_to_both(cluster, "user", 2)) == {200: 2}
    assert cluster.engine.most_running == 2


async def test_twenty_simultaneous_calls_overshoot_a_budget_by_less_than_one_call(cluster):
    # Each holds a little more than it will cost: 0.4 GPU-hours of output, and its prompt.
    cluster.budget(add_user(cluster, "user"), 1)
    cluster.engine.reply = after(gate := asyncio.Event(), answer(completion=40_000))
    await eventually(lambda: spent_and_held(cluster, 1))
    requests = send_to_both(cluster, "user", 20, max_tokens=40_000)
    await eventually(lambda: sum(request.done() for request in requests) == 17)
    gate.set()
    assert await statuses(requests) == {200: 3, 429: 17}
    settled = [(pytest.approx(1.2, abs=0.001), 0)]
    for number, route in enumerate((cluster.a, cluster.b)):
        # A request is settled just after its answer is sent.
        await eventually(lambda number=number: spent_and_held(cluster, number) == settled)
        assert (await route.send("user")).json()["error"]["code"] == "insufficient_quota"


async def test_a_burst_on_both_passes_each_grant_by_less_than_one_call(cluster):
    key = add_user(cluster, "user")
    for label, amount, ends_at in (("first", 1, "2099-01-01"), ("second", 0.5, "2100-01-01")):
        grant = {"label": label, "period": "once", "max_cost": amount, "ends_at": ends_at}
        cluster.replicas[0].admin("PUT", "budgets", {"kind": "key", "name": key["id"], **grant})
    cluster.engine.reply = after(gate := asyncio.Event(), answer(completion=40_000))
    await eventually(lambda: len(spent_and_held(cluster, 1)) == 2)
    requests = send_to_both(cluster, "user", 40, max_tokens=40_000)
    await eventually(lambda: sum(request.done() for request in requests) + cluster.engine.running == 40)
    gate.set()
    assert await statuses(requests) == {200: 5, 429: 35}
    settled = [(pytest.approx(1.2, abs=0.001), 0), (pytest.approx(0.8, abs=0.001), 0)]
    for number, route in enumerate((cluster.a, cluster.b)):
        await eventually(lambda number=number: spent_and_held(cluster, number) == settled)
        assert (await route.send("user")).json()["error"]["code"] == "insufficient_quota"


def spent_and_held(cluster, number):
    headers = {"authorization": f"Bearer {cluster.keys['user']}"}
    usage = httpx.get(
        f"{cluster.replicas[number].url}/v1/usage", headers=headers, trust_env=False, timeout=60
    ).json()
    return [(budget["spent"], budget["held"]) for budget in usage["budgets"]]


async def test_shares_and_max_active_hold_with_each_organisation_flooding_its_own_replica(cluster):
    add_user(cluster, "north"), add_user(cluster, "south", "chem")
    slots = cluster.engine.reply = Slots(16)
    cluster.a.keep_sending("south", 96)
    cluster.b.keep_sending("north", 24)
    for route in (cluster.a, cluster.b):
        await eventually(lambda route=route: route.has(inflight=16, queued=104))
        assert await route.metric("llmflow_inflight") == 16
        assert await route.metric("llmflow_queue_depth") == 104
    assert sum([await route.metric("llmflow_schedules_pool") for route in (cluster.a, cluster.b)]) == 1
    await slots.filled()
    held = []
    for _ in range(16 + 200):
        await slots.turn_over()
        held.append(sum(user == "south" for user, _ in slots.running) / len(slots.running))
    assert sum(held[16:]) / 200 == pytest.approx(0.25, abs=0.03)
    assert cluster.engine.most_running == 16


@pytest.mark.parametrize("team", ["nlp", "vision"])
async def test_a_flood_on_one_replica_delays_a_person_or_team_on_the_other_by_one_turnover(cluster, team):
    add_user(cluster, "flood"), add_user(cluster, "person", team)
    slots = cluster.engine.reply = Slots(16)
    for _ in range(40):
        cluster.a.send("flood")
    await slots.filled()
    await eventually(lambda: cluster.b.has(queued=24))
    cluster.b.send("person")
    await eventually(lambda: cluster.a.has(queued=25))
    assert [await slots.turn_over() for _ in range(2)] == ["person", "flood"]


async def test_owners_on_one_replica_reclaim_from_borrowers_on_the_other(cluster):
    add_user(cluster, "owner"), add_user(cluster, "borrower", "chem")
    await cluster.reload(slots=4, reclaim_after="50ms")
    slots = cluster.engine.reply = Slots(4)
    requests = [cluster.a.send("borrower") for _ in range(4)]
    await slots.filled()
    requests += [cluster.b.send("owner") for _ in range(3)]
    await eventually(lambda: slots.started.count("owner") == 3)
    assert (cluster.engine.cancelled, slots.started[4:]) == (3, ["owner"] * 3)
    slots.finish_all()
    assert await statuses(requests) == {200: 7}


async def test_a_server_that_one_replica_finds_down_is_out_for_both_until_it_works(cluster):
    async def both_say(state):
        return [(await route.pool())["servers"][0]["breaker"] for route in (cluster.a, cluster.b)] == [
            state
        ] * 2

    add_user(cluster, "user")
    await cluster.engine.stop()
    await eventually(lambda: answers_with(cluster.a, "user", 503))
    await eventually(lambda: both_say("open"))
    cluster.engine = await FakeEngine().start(cluster.engine_port)
    await eventually(lambda: both_say("closed"))
    assert await statuses(send_to_both(cluster, "user", 2)) == {200: 2}


async def test_a_change_on_one_replica_or_by_a_command_reaches_the_others_caches(cluster):
    """The caches last an hour here, so only the news can explain it."""
    revoked, limited, capped, by_command = (add_user(cluster, name) for name in "rlcm")
    assert await statuses(cluster.b.send(name) for name in "rlcm") == {200: 4}
    first = cluster.replicas[0]
    first.admin("DELETE", f"keys/{revoked['id']}").raise_for_status()
    first.admin("PATCH", f"keys/{limited['id']}", {"rpm": 1}).raise_for_status()
    cluster.budget(capped, COST)
    script = (
        "from accounts.actor import Actor; from accounts.services.keys import revoke_key;"
        f"revoke_key(Actor.operator(), Key.objects.get(id='{by_command['id']}'))"
    )
    environment = os.environ | {"LLMFLOW_CONFIG": str(first.config_path)}
    done = await asyncio.to_thread(manage, "shell", "--command", script, env=environment)
    assert done.returncode == 0, done.stderr
    for name, status in (("r", 401), ("l", 429), ("c", 429), ("m", 401)):
        await eventually(lambda name=name, status=status: answers_with(cluster.b, name, status))


@pytest.mark.parametrize(("fault", "cure"), [("stop", "start"), ("freeze", "thaw")])
async def test_without_redis_new_requests_are_refused_and_a_stream_ends_and_is_charged(cluster, fault, cure):
    cluster.budget(add_user(cluster, "user"), 1)
    last = delta("b", counts=usage(), finish="stop")
    cluster.engine.reply = stream(delta("a"), gate := asyncio.Event(), last, DONE)
    running = cluster.a.send("user", stream=True)
    await eventually(lambda: cluster.a.results and cluster.a.results[0].body)
    getattr(cluster.redis, fault)()
    try:
        refused = await asyncio.gather(*send_to_both(cluster, "user", 2))
        assert [(r.status, r.json()["error"]["code"]) for r in refused] == [(503, "redis_unavailable")] * 2
        assert [health["reason"] for health in cluster.health()] == ["Redis cannot be reached"] * 2
        gate.set()
        assert (await running).whole
    finally:
        getattr(cluster.redis, cure)()
    await eventually(cluster.is_well)
    await eventually(lambda: spent_and_held(cluster, 1) == [(COST, 0)])
    assert not any(PASSWORD in replica.log.read_text() for replica in cluster.replicas)


async def test_failed_authentications_are_counted_over_both(cluster):
    """It is the last, since wrong keys from this address then get 429 for a minute."""
    add_user(cluster, "user")
    assert await answers_with(cluster.b, "user", 200)

    guesses = itertools.count()

    def guess_is_refused(route):
        cluster.keys["stranger"] = f"llmf-guess-{next(guesses)}"
        return answers_with(route, "stranger", 429)

    async def b_refuses_once_a_does():
        await eventually(lambda: guess_is_refused(cluster.a))
        # The news is ahead of this request's answer on B's connection to Redis.
        assert await answers_with(cluster.b, "user", 200)
        return await guess_is_refused(cluster.b)

    # The minute that an earlier test's failure began may end during the first try.
    assert await b_refuses_once_a_does() or await b_refuses_once_a_does()
