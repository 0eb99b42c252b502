"""One contract for the rules in Python and in Lua. Each is a parameter of the `counters` fixture."""

import asyncio
import random
import time
import uuid

import pytest

from accounts.callers import Bucket, RateLimits
from budgets.models import Budget
from budgets.periods import DAY
from proxy.errors import ApiError
from proxy.limits.caps import Cap, Shortfall
from proxy.limits.counters import Admission, Hold
from proxy.limits.local_counters import LocalCounters
from proxy.limits.redis_counters import RedisCounters
from tests.support.redis import clock, join, redis_server  # noqa: F401

# ruff: noqa: F811


@pytest.fixture(params=["local", "shared"])
async def counters(request, clock, join):
    if request.param == "local":
        return LocalCounters(clock)
    return await join(lambda client: RedisCounters(client, clock))


def admission(tokens=0, key="key-1", advance=None, also=(), **limits):
    buckets = [Bucket(key, RateLimits(**limits))] if limits else []
    return Admission(uuid.uuid4().hex, (*buckets, *also), tokens, tokens if advance is None else advance)


def cap(limit, number=1, days_ahead=1, period="day"):
    return Cap.of(Budget(id=number, period=period, max_cost=limit), time.time() + days_ahead * DAY)


def exceeded(status):
    return next((standing.exceeded for standing in status.standings if standing.exceeded), None)


async def refuser(counters, asking):
    return exceeded((await counters.admit(asking, []))[0])


async def refusal(counters, asking):
    status, _ = await counters.admit(asking, [])
    with pytest.raises(ApiError) as raised:
        status.require_room()
    return raised.value


async def use(counters, tokens, **limits):
    request = admission(tokens, **limits)
    assert await refuser(counters, request) is None
    await counters.settle(request, tokens, [], 0)


async def top_up(counters, request, caps, amount, advance=0):
    """The code of the refusal, if there is one."""
    answered = asyncio.get_running_loop().create_future()
    counters.top_up(Hold(request._replace(advance=advance), caps, amount), answered.set_result)
    refusal = await answered
    return refusal and (refusal.refusal(429) if isinstance(refusal, Shortfall) else refusal).code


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
    left = [status.headers()[b"x-ratelimit-remaining-" + name] for name in (b"requests", b"tokens")]
    assert (status.is_taken, left) == (True, [b"8", b"30"])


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
        await use(counters, 1, **{limit: 100})
    assert (await refusal(counters, admission(1, **{limit: 2}))).message.endswith("Try again in 30 s.")
    clock.advance(30)
    assert await refuser(counters, admission(1, **{limit: 2})) is None


@pytest.mark.parametrize("edited", [{"tpm": 100, "rpm": 1}, {"tpm": 101}, {"rpm": 5}])
async def test_no_other_edit_clears_a_debt_of_tokens(counters, edited):
    await use(counters, 500, tpm=100, rpm=5)
    await counters.admit(other := admission(**edited), [])
    await counters.settle(other, 0, [], 0)
    assert (await refusal(counters, admission(tpm=edited.get("tpm", 100)))).retry_after > 230


async def test_a_request_takes_from_all_its_buckets_or_from_none(counters):
    person = Bucket("member", RateLimits(rpm=3), is_shared=True)
    own = [await refuser(counters, admission(rpm=1, also=[person])) for _ in range(5)]
    others = [await refuser(counters, admission(also=[person])) for _ in range(3)]
    assert (own.count(None), others) == (1, [None, None, "rpm"])
    assert "together limited to 3" in (await refusal(counters, admission(also=[person]))).message


async def test_the_wait_is_short_while_only_an_advance_is_in_the_way(counters):
    await counters.admit(running := admission(10, advance=32_000, tpm=1000), [])
    assert (await refusal(counters, admission(10, tpm=1000))).retry_after == 1
    await counters.settle(running, 1990, [], 0)
    assert (await refusal(counters, admission(10, tpm=1000))).retry_after == 60


async def test_what_refilled_while_a_request_ran_pays_for_its_tokens(counters, clock):
    await counters.admit(running := admission(300, tpm=100), [])
    clock.advance(120)
    await counters.settle(running, 250, [], 0)
    assert [await refuser(counters, admission(tokens, tpm=100)) for tokens in (51, 50)] == ["tpm", None]


async def test_an_advance_that_is_given_back_clears_no_others_debt(counters, clock):
    await counters.admit(idle := admission(1, advance=500, tpm=100), [])
    clock.advance(300)
    await use(counters, 400, tpm=100)
    await counters.settle(idle, 0, [], 0)
    assert (await refusal(counters, admission(tpm=100))).retry_after == 180


@pytest.mark.parametrize(("limit", "code"), [("budget", "budget_held"), ("tpm", "rate_limit_exceeded")])
async def test_a_top_up_is_granted_while_all_but_the_largest_hold_fit(counters, limit, code):
    caps, limits = ([cap(100)], {}) if limit == "budget" else ([], {"tpm": 100})
    first, second, large = requests = [admission(advance=amount, **limits) for amount in (30, 30, 500)]
    for request in requests:
        await counters.admit(request, caps)
        assert await counters.hold(request, caps, request.advance) is None
    assert await top_up(counters, first, caps, 60, 60) is None
    assert await top_up(counters, second, caps, 40, 40) == code
    assert await top_up(counters, second, caps, 39, 39) is None
    await counters.settle(large, 0, [], 0)
    assert await top_up(counters, first, caps, 9000, 9000) is None
    for request in (first, second):
        await counters.settle(request, 0, [], 0)
    assert await counters.balances(caps) == [(0, 0)] * len(caps)
    assert await refuser(counters, admission(100, **limits)) is None


async def test_a_top_up_that_one_limit_refuses_takes_from_no_other(counters):
    await counters.admit(running := admission(10, tpm=100), [cap(10)])
    await counters.hold(running, [cap(10)], 1)
    await counters.settle(admission(), 0, [cap(10)], 10)
    assert await top_up(counters, running, [cap(10)], 5, 90) == "insufficient_quota"
    assert await counters.balances([cap(10)]) == [(10, 1)]
    assert await refuser(counters, admission(90, tpm=100)) is None


@pytest.mark.parametrize("limit", ["rpm", "tpm", "max_inflight"])
async def test_a_process_foresees_a_refusal_for_as_long_as_it_would_come(counters, clock, limit):
    running = admission(2, **{limit: 1})
    foreseen = [exceeded(counters.foresee(running.buckets, [])[0])]
    await counters.admit(running, [])
    foreseen.append(exceeded(counters.foresee(running.buckets, [])[0]))
    await counters.settle(running, 2, [], 0)
    clock.advance(60)
    assert [*foreseen, exceeded(counters.foresee(running.buckets, [])[0])] == [None, limit, None]


async def test_a_long_stream_whose_tokens_have_been_refilled_leaves_no_refusal_to_foresee(counters, clock):
    await counters.admit(running := admission(10, tpm=100), [])
    assert await top_up(counters, running, [], 0, 1000) is None
    clock.advance(600)
    await counters.settle(running, 1000, [], 0)
    assert exceeded(counters.foresee(running.buckets, [])[0]) is None


async def test_a_spent_budget_is_foreseen_until_it_is_raised(counters):
    await counters.settle(admission(), 0, [cap(10)], 10)
    await counters.admit(admission(), [cap(10)])
    assert counters.foresee([], [cap(10)])[1].exhausted
    assert counters.foresee([], [cap(11)])[1] is None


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
    both = LocalCounters(clock), await join(lambda client: RedisCounters(client, clock))
    caps = [cap(400), cap(900, number=2)]
    limits = [{"rpm": 60, "tpm": 6000}, {"tpm": 600, "max_inflight": 3}, {"max_inflight": 2}]

    person = Bucket("member", RateLimits(rpm=120, tpm=1200), is_shared=True)

    async def on_both(method, *arguments):
        local, in_redis = [await getattr(counters, method)(*arguments) for counters in both]
        if method == "admit":
            local, in_redis = (
                (rates.is_taken, exceeded(rates), shortfall, rates.headers())
                for rates, shortfall in (local, in_redis)
            )
        assert local == in_redis, (method, arguments)
        return local

    for number in range(300):
        some_caps, step = chance.sample(caps, chance.randrange(3)), chance.random()
        if step < 0.4:
            key, tokens, also = chance.randrange(len(limits)), chance.randrange(500), [person][: seed % 2]
            asking = admission(tokens, f"key-{key}", tokens + chance.randrange(500), also, **limits[key])
            foreseen = [counters.foresee(asking.buckets, [])[0] for counters in both]
            if (await on_both("admit", asking, some_caps))[0]:
                assert not any(map(exceeded, foreseen))
                running.append(asking)
                await on_both("hold", asking, some_caps, chance.randrange(80))
        elif step < 0.6 and running:
            more = (chance.choice(running), some_caps, 80 + number, 1000 + 3 * number)
            local, in_redis = [await top_up(counters, *more) for counters in both]
            assert local == in_redis, more
        elif step < 0.85 and running:
            ended = running.pop(chance.randrange(len(running)))
            await on_both("settle", ended, chance.randrange(900), some_caps, chance.randrange(15))
            await on_both("balances", caps)
        else:
            # Quarters of a minute, which a float holds exactly.
            clock.advance(15 * chance.randrange(3))


async def test_settling_again_corrects_the_cost_but_never_below_nothing(counters):
    request, spends = admission(), []
    for cost in (5, 2, -3, -9):
        await counters.settle(request, 0, [cap(10)], cost)
        spends += [balance.spent for balance in await counters.balances([cap(10)])]
    assert spends == [5, 7, 4, 0]


@pytest.mark.parametrize(
    ("in_ledger", "is_stored", "spent"),
    [(5, True, 8), (0, False, 3), (5, False, 5)],
    ids=["stored", "lost", "stored, but thought lost"],
)
async def test_provisional_spend_counts_at_once_and_stays_if_stored(counters, in_ledger, is_stored, spent):
    budget = cap(10)
    await counters.settle(admission(), 0, [budget], 3)
    counters.spend_provisionally("line", [budget], 5)
    await counters.catch_up([(budget, in_ledger)])
    assert await counters.balances([budget]) == [(8, 0)]
    counters.end_provisional("line", is_stored=is_stored)
    assert await counters.balances([budget]) == [(spent, 0)]


def as_line(asking):
    return asking._replace(buckets=[bucket._replace(leaves_half=True) for bucket in asking.buckets])


@pytest.mark.parametrize(
    ("limit", "size", "lines", "calls"),
    [("rpm", 5, 2, 3), ("tpm", 40, 2, 2), ("max_inflight", 4, 2, 2)]
    + [(limit, 1, 1, 0) for limit in ("rpm", "tpm", "max_inflight")],
)
async def test_lines_take_half_of_a_limit_and_calls_only_the_rest(counters, limit, size, lines, calls):
    for _ in range(lines):
        assert await refuser(counters, as_line(admission(10, **{limit: size}))) is None
    assert await refuser(counters, as_line(admission(10, **{limit: size}))) == limit
    for _ in range(calls):
        assert await refuser(counters, admission(10, **{limit: size})) is None
    assert await refuser(counters, admission(10, **{limit: size})) == limit


async def test_lines_alone_get_all_that_refills(counters, clock):
    for _ in range(2):
        await refuser(counters, as_line(admission(rpm=4)))
    for _ in range(4):
        assert (await refusal(counters, as_line(admission(rpm=4)))).retry_after == 15
        clock.advance(15)
        assert await refuser(counters, as_line(admission(rpm=4))) is None
