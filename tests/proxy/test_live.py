"""The contract of live state. Every implementation is a parameter of the `live` fixture."""

import asyncio
import time
import uuid

import pytest

from accounts.callers import RateLimits
from budgets.models import Budget
from budgets.periods import DAY
from proxy.live import Cap, Claim, LocalLive, SharedLive
from tests.support.redis import clock, join, redis_server  # noqa: F401

# ruff: noqa: F811


@pytest.fixture(params=["local", "shared"])
async def live(request, clock, join):
    return LocalLive(clock) if request.param == "local" else await join(SharedLive)


def claim(tokens=0, key="key-1", **limits):
    return Claim(uuid.uuid4().hex, key, RateLimits(**limits), tokens)


def cap(limit, number=1, days_ahead=1, period="day"):
    return Cap.of(Budget(id=number, period=period, max_cost=limit), time.time() + days_ahead * DAY)


async def refuser(live, asking):
    return (await live.admit(asking, []))[0].refused_by


async def test_requests_a_minute_refill_evenly_for_each_key(live, clock):
    assert [await refuser(live, claim(rpm=2)) for _ in range(3)] == [None, None, "rpm"]
    assert await refuser(live, claim(key="key-2", rpm=2)) is None
    clock.advance(30)
    assert [await refuser(live, claim(rpm=2)) for _ in range(2)] == [None, "rpm"]


async def test_a_refusal_by_one_limit_or_a_budget_takes_from_no_other(live):
    limits = {"rpm": 10, "tpm": 100, "max_inflight": 2}
    await live.admit(claim(60, **limits), [])
    assert await refuser(live, claim(60, **limits)) == "tpm"
    assert (await live.admit(claim(1, **limits), [cap(0)]))[1].exhausted
    allowance, _ = await live.admit(claim(10, **limits), [])
    assert (allowance.refused_by, int(allowance.requests_left), int(allowance.tokens_left)) == (None, 8, 30)


async def test_settling_puts_the_tokens_used_in_place_of_those_expected(live):
    await live.admit(first := claim(100, tpm=100), [])
    await live.settle(first, 10, [], 0)
    assert [await refuser(live, claim(tokens, tpm=100)) for tokens in (95, 90)] == ["tpm", None]


async def test_a_request_larger_than_the_bucket_runs_once_and_leaves_a_debt(live, clock):
    assert await refuser(live, claim(300, tpm=100)) is None
    clock.advance(60)
    assert await refuser(live, claim(1, tpm=100)) == "tpm"


@pytest.mark.parametrize("limit", ["rpm", "tpm"])
async def test_a_lowered_limit_empties_the_bucket_and_leaves_no_debt(live, clock, limit):
    for _ in range(20):
        await live.admit(claim(1, **{limit: 100}), [])
    allowance, _ = await live.admit(claim(1, **{limit: 2}), [])
    assert allowance.refusal.message.endswith("Try again in 30 s.")
    clock.advance(30)
    assert await refuser(live, claim(1, **{limit: 2})) is None


async def test_a_refused_claim_gives_back_no_place_in_flight(live):
    running, refused = claim(max_inflight=1), claim(max_inflight=1)
    assert [await refuser(live, running), await refuser(live, refused)] == [None, "max_inflight"]
    await live.settle(refused, 0, [], 0)
    assert await refuser(live, claim(max_inflight=1)) == "max_inflight"
    await live.settle(running, 0, [], 0)
    assert await refuser(live, claim(max_inflight=1)) is None


async def test_of_twenty_holds_of_four_against_ten_three_are_placed(live):
    shortfalls = await asyncio.gather(*(live.hold(claim(), [cap(10)], 4) for _ in range(20)))
    assert shortfalls.count(None) == 3
    assert not any(found.exhausted for found in shortfalls if found)


async def test_a_hold_is_placed_on_every_budget_or_on_none(live):
    caps = [cap(10), cap(0, number=2)]
    assert (await live.hold(claim(), caps, 4)).cap == caps[1]
    assert await live.balances(caps) == [(0, 0), (0, 0)]


async def test_the_exhausted_budget_that_resets_last_is_named(live):
    caps = [cap(0), cap(0, number=2, days_ahead=3), cap(1, number=3, days_ahead=9)]
    await live.hold(claim(), caps[2:], 1)
    assert (await live.admit(claim(), caps))[1] == (caps[1], True)


async def test_a_hold_crosses_midnight_and_is_charged_to_the_new_day(live):
    today, tomorrow = cap(10), cap(10, days_ahead=2)
    await live.hold(running := claim(), [today], 4)
    assert await live.balances([tomorrow]) == [(0, 4)]
    await live.settle(running, 0, [tomorrow], 3)
    assert await live.balances([today, tomorrow]) == [(0, 0), (3, 0)]


async def test_catching_up_neither_loses_unstored_spend_nor_counts_it_twice(live):
    # Beyond 2**53, where a float would lose the last digit.
    budget, stored = cap(10**18), 10**17 + 1
    await live.catch_up([(budget, stored)])
    await live.settle(claim(), 0, [budget], 2)
    for shown in (stored, stored + 2):
        await live.catch_up([(budget, shown)])
        assert await live.balances([budget]) == [(stored + 2, 0)]
