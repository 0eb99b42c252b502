"""Leases and recovery, on a real Redis whose script reads a clock that the test moves."""

import asyncio

import pytest

from proxy.errors import ApiError
from proxy.live import SharedLive
from proxy.shared import Link
from tests.proxy.test_live import cap, claim, refuser
from tests.support.clock import eventually
from tests.support.redis import PASSWORD

REBUILDING = "the state in Redis is being rebuilt"


async def renew(link):
    link.renew()
    await link.ask("ping")


async def reopen(links, clock):
    await eventually(lambda: all(link.problem() == REBUILDING for link in links))
    for link in links:
        await renew(link)
    clock.advance(1)
    for link in links:
        await renew(link)


async def test_what_a_dead_replica_held_returns_when_its_lease_ends(join, clock, redis_server):
    alive, dead = await join(SharedLive), await join(SharedLive)
    await dead.admit(running := claim(max_inflight=1), [])
    await dead.hold(running, [cap(10)], 10)
    join.links.pop()._task.cancel()
    for _ in range(5):
        assert await refuser(alive, claim(max_inflight=1)) == "max_inflight"
        clock.advance(1)
        await renew(join.links[0])
    assert redis_server.held() == {}
    assert await refuser(alive, claim(max_inflight=1)) is None


@pytest.mark.parametrize("saved", [False, True], ids=["empty", "an old copy"])
async def test_lost_state_is_said_again_and_nothing_is_granted_meanwhile(join, clock, redis_server, saved):
    first, second = await join(SharedLive), await join(SharedLive)
    if saved:
        redis_server.client.save()
    clock.advance(1)
    for link in join.links:
        await renew(link)
    await first.catch_up([(cap(10), 3)])
    await first.admit(running := claim(max_inflight=1), [])
    await first.hold(running, [cap(10)], 4)
    redis_server.stop()
    await eventually(lambda: not any(link.is_open for link in join.links))
    redis_server.start()
    clock.advance(0)
    await eventually(lambda: all(link.problem() == REBUILDING for link in join.links))
    with pytest.raises(ApiError, match="redis_unavailable"):
        await second.admit(claim(), [])
    await reopen(join.links, clock)
    assert await second.balances([cap(10)]) == [(3, 4)]
    assert await refuser(second, claim(max_inflight=1)) == "max_inflight"
    await first.settle(running, 0, [], 0)
    assert redis_server.held() == {}


async def test_a_frozen_redis_refuses_and_keeps_nothing_of_what_it_was_sent(join, redis_server):
    live = await join(SharedLive)
    await live.admit(ending := claim(max_inflight=2), [])
    redis_server.freeze()
    with pytest.raises(ApiError, match="redis_unavailable"):
        await live.admit(claim(max_inflight=2), [])
    assert join.links[0].problem() == "Redis cannot be reached"
    await live.settle(ending, 0, [], 0)
    redis_server.thaw()
    await eventually(lambda: join.links[0].is_open)
    assert redis_server.held() == {}


async def test_a_request_that_leaves_before_the_answer_keeps_nothing(join, redis_server):
    live, leaving = await join(SharedLive), claim(max_inflight=1)
    asking = asyncio.create_task(live.admit(leaving, []))
    await asyncio.sleep(0)
    asking.cancel()
    await live.settle(leaving, 0, [], 0)
    assert redis_server.held() == {}


async def test_no_request_can_overflow_a_count(join):
    live = await join(SharedLive)
    await live.admit(huge := claim(10**30, tpm=10), [cap(10)])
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
    link = Link(configure(redis_server.hcl))
    await link.start()
    await link.close()
    assert said in caplog.text
    assert PASSWORD not in caplog.text and "127.0.0.1" not in caplog.text
