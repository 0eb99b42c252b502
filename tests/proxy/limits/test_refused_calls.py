import pytest

from accounts.callers import Bucket, RateLimits
from proxy.limits.rate_status import RateStatus, Standing
from proxy.limits.refused_calls import KEPT_SECONDS, RefusedCalls
from proxy.redis.broadcasts import Broadcasts
from tests.support.clock import Clock, eventually
from tests.support.redis import clock, join, redis_server  # noqa: F401

# ruff: noqa: F811


def refusal(limit, size):
    bucket = Bucket("key-1", RateLimits(**{limit: size}))
    return bucket, RateStatus([Standing(bucket, size, 0, 0, limit)], 0, is_taken=False)


@pytest.mark.parametrize("limit", ["rpm", "max_inflight"])
def test_a_limit_of_which_lines_leave_half_does_not_stop_them(limit):
    refused, (bucket, rates) = RefusedCalls(Clock()), refusal(limit, 2)
    refused.note(rates)
    assert refused.limits_among([bucket]) == set()


async def test_other_replicas_hear_of_a_flood_of_refusals_once(join, clock):
    def replica(client):
        refused = RefusedCalls(clock)
        refused.tell_others = Broadcasts(client).share("refusal", refused.hear)
        return refused

    first, second, heard = await join(replica), await join(replica), []
    second.on_refusal = lambda: heard.append(True)
    bucket, rates = refusal("max_inflight", 1)
    for _ in range(3):
        first.note(rates)
    await eventually(lambda: second.limits_among([bucket]) == {"max_inflight"})
    assert len(heard) == 1
    clock.advance(KEPT_SECONDS + 1)
    assert second.limits_among([bucket]) == set()
