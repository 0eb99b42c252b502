import pytest

from fairshare.servers import ServerState
from fairshare.slot_time import SlotSeconds
from tests.fairshare.driver import Driver


def test_what_an_outage_withheld_is_counted_apart():
    pool = Driver(capacity=8, servers={"one": 4, "two": 4}, reclaim_after=99, overcommit=1)
    pool.set_state("two", ServerState.DOWN)
    tickets = pool.flood(8, "a")
    pool.wait(10)
    # Of its six slots, it got the three that were left, and borrowed a fourth.
    assert pool.scheduler.drain_slot_seconds(pool.now) == {
        "a": SlotSeconds(entitled=30, received=40, borrowed=10, outage=20),
        "b": SlotSeconds(lent=10),
    }
    pool.set_state("one", ServerState.DOWN)
    for ticket in tickets:
        pool.finish(ticket)
    pool.wait(10)
    assert pool.scheduler.drain_slot_seconds(pool.now) == {
        "a": SlotSeconds(outage=60),
        "b": SlotSeconds(outage=20),
    }


@pytest.mark.parametrize("shares", [{"a": 0.75, "b": 0.25}, {"a": 0.25, "b": 0.25}])
def test_whatever_is_borrowed_was_lent_or_is_overcommit(shares):
    pool = Driver(servers={"gpu": None}, overcommit=2.5, shares=shares, reclaim_after=99)
    for org, count in [("a", 4), ("a", 3), ("guest", 1), ("b", 2)]:
        pool.flood(count, org)
        pool.wait(7)
    totals = pool.scheduler.drain_slot_seconds(pool.now).values()
    lent, overcommit = sum(each.lent for each in totals), sum(each.overcommit for each in totals)
    assert lent and overcommit and lent + overcommit == pytest.approx(sum(each.borrowed for each in totals))
