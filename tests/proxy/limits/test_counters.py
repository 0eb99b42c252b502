"""One contract for the rules in Python and in Lua. Each is a parameter of the `counters` fixture."""

import asyncio
import random
import time
import uuid

import pytest

from accounts.callers import RateLimits
from budgets.models import Budget
from budgets.periods import DAY
from proxy.limits.caps import Cap
from proxy.limits.counters import Admission
from proxy.limits.local_counters import LocalCounters
from proxy.limits.redis_counters import RedisCounters
from tests.support.redis import clock, join, redis_server  # noqa: F401

# ruff: noqa: F811


@pytest.fixture(params=["local", "shared"])
async def counters(request, clock, join):
    return LocalCounters(clock) if request.param == "local" else await join(RedisCounters)


def admission(tokens=0, key="key-1", **limits):
    return Admission(uuid.uuid4().hex, key, RateLimits(**limits), tokens)


def cap(limit, number=1, days_ahead=1, period="day"):
    return Cap.of(Budget(id=number, period=period, max_cost=limit), time.time() + days_ahead * DAY)


async def refuser(counters, asking):
    return (await counters.admit(asking, []))[0].refused_by


async def test_requests_a_minute_refill_evenly_for_each_key(counters, clock):
    assert [await refuser(counters, admission(rpm=2)) for _ in range(3)] == [None, None, "rpm"]
    assert await refuser(counters, admission(key="key-2", rpm=2)) is None
    clock.advance(30)
    assert [await refuser(counters, admission(rpm=2)) for _ in range(2)] == [None, "rpm"]


async def test_a_refusal_by_one_limit_or_a_budget_takes_from_no_other(counters):
    limits = {"rpm": 10, "tpm": 100, "max_inflight": 2}
    await counters.admit(admission(60, **limits), [])
    assert await refuser(counters, admission(60, **limits)) == "tpm"
    assert (await counters.admit(admission(1, **limits), [cap(0)]))[1].exhausted
    status, _ = await counters.admit(admission(10, **limits), [])
    assert (status.refused_by, int(status.requests_left), int(status.tokens_left)) == (None, 8, 30)


async def test_settling_puts_the_tokens_used_in_place_of_those_expected(counters):
    await counters.admit(first := admission(100, tpm=100), [])
    await counters.settle(first, 10, [], 0)
    assert [await refuser(counters, admission(tokens, tpm=100)) for tokens in (95, 90)] == ["tpm", None]


async def test_a_request_larger_than_the_bucket_runs_once_and_leaves_a_debt(counters, clock):
    assert await refuser(counters, admission(300, tpm=100)) is None
    clock.advance(60)
    assert await refuser(counters, admission(1, tpm=100)) == "tpm"


@pytest.mark.parametrize("limit", ["rpm", "tpm"])
async def test_a_lowered_limit_empties_the_bucket_and_leaves_no_debt(counters, clock, limit):
    for _ in range(20):
        await counters.admit(admission(1, **{limit: 100}), [])
    status, _ = await counters.admit(admission(1, **{limit: 2}), [])
    assert status.refusal.message.endswith("Try again in 30 s.")
    clock.advance(30)
    assert await refuser(counters, admission(1, **{limit: 2})) is None


async def test_a_refused_claim_gives_back_no_place_in_flight(counters):
    running, refused = admission(max_inflight=1), admission(max_inflight=1)
    assert [await refuser(counters, running), await refuser(counters, refused)] == [None, "max_inflight"]
    await counters.settle(refused, 0, [], 0)
    assert await refuser(counters, admission(max_inflight=1)) == "max_inflight"
    await counters.settle(running, 0, [], 0)
    assert await refuser(counters, admission(max_inflight=1)) is None


async def test_of_twenty_holds_of_four_against_ten_three_are_placed(counters):
    shortfalls = await asyncio.gather(*(counters.hold(admission(), [cap(10)], 4) for _ in range(20)))
    assert shortfalls.count(None) == 3
    assert not any(found.exhausted for found in shortfalls if found)


async def test_a_hold_is_placed_on_every_budget_or_on_none(counters):
    caps = [cap(10), cap(0, number=2)]
    assert (await counters.hold(admission(), caps, 4)).cap == caps[1]
    assert await counters.balances(caps) == [(0, 0), (0, 0)]


async def test_the_exhausted_budget_that_resets_last_is_named(counters):
    caps = [cap(0), cap(0, number=2, days_ahead=3), cap(1, number=3, days_ahead=9)]
    await counters.hold(admission(), caps[2:], 1)
    assert (await counters.admit(admission(), caps))[1] == (caps[1], True)


async def test_a_hold_crosses_midnight_and_is_charged_to_the_new_day(counters):
    today, tomorrow = cap(10), cap(10, days_ahead=2)
    await counters.hold(running := admission(), [today], 4)
    assert await counters.balances([tomorrow]) == [(0, 4)]
    await counters.settle(running, 0, [tomorrow], 3)
    assert await counters.balances([today, tomorrow]) == [(0, 0), (3, 0)]


async def test_catching_up_neither_loses_unstored_spend_nor_counts_it_twice(counters):
    # Beyond 2**53, where a float would lose the last digit.
    budget, stored = cap(10**18), 10**17 + 1
    await counters.catch_up([(budget, stored)])
    await counters.settle(admission(), 0, [budget], 2)
    for shown in (stored, stored + 2):
        await counters.catch_up([(budget, shown)])
        assert await counters.balances([budget]) == [(stored + 2, 0)]


@pytest.mark.parametrize("seed", range(5))
async def test_python_and_lua_agree_at_every_step_of_a_random_history(seed, clock, join):
    chance, running = random.Random(seed), []
    both = LocalCounters(clock), await join(RedisCounters)
    caps = [cap(400), cap(900, number=2)]
    # Each rate is a multiple of 60, so that whole seconds refill whole amounts.
    limits = [{"rpm": 60, "tpm": 6000}, {"tpm": 600, "max_inflight": 3}, {"max_inflight": 2}]

    async def on_both(method, *arguments):
        local, in_redis = [await getattr(counters, method)(*arguments) for counters in both]
        if method == "admit":
            local, in_redis = (
                (rates.refused_by, round(rates.requests_left, 3), round(rates.tokens_left, 3), shortfall)
                for rates, shortfall in (local, in_redis)
            )
        assert local == in_redis, (method, arguments)
        return local

    for _ in range(300):
        some_caps, step = chance.sample(caps, chance.randrange(3)), chance.random()
        if step < 0.5:
            key = chance.randrange(len(limits))
            asking = admission(chance.randrange(900) + 0.5, f"key-{key}", **limits[key])
            refused_by, _, _, shortfall = await on_both("admit", asking, some_caps)
            if not (refused_by or shortfall):
                running.append(asking)
                await on_both("hold", asking, some_caps, chance.randrange(80))
        elif step < 0.85 and running:
            ended = running.pop(chance.randrange(len(running)))
            await on_both("settle", ended, chance.randrange(900), some_caps, chance.randrange(30))
            await on_both("balances", caps)
        else:
            clock.advance(chance.randrange(20))


async def test_settling_again_corrects_the_cost_but_never_below_nothing(counters):
    request, spends = admission(), []
    for cost in (5, 2, -3, -9):
        await counters.settle(request, 0, [cap(10)], cost)
        spends += [balance.spent for balance in await counters.balances([cap(10)])]
    assert spends == [5, 7, 4, 0]
