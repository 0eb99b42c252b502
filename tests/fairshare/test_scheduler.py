import json
from collections import Counter
from dataclasses import replace

import pytest

from fairshare.handover import Handover
from fairshare.org_queues import WIDE_TICKETS_IN_VIEW
from fairshare.servers import ServerState
from fairshare.slot_time import SlotSeconds
from fairshare.tickets import Reason
from tests.fairshare.driver import Driver

TWO = {"one": 2, "two": 2}


def test_borrowers_stop_at_the_overcommit_and_an_owner_does_not():
    pool = Driver(servers={"gpu": None}, overcommit=2.5)
    pool.flood(20, "a")
    assert [dispatch.priority for dispatch in pool.running.values()] == [0] * 3 + [10] * 7
    assert pool.running[pool.send("b", batch=True)].priority == 1


def test_unless_overcommit_is_set_a_server_with_no_max_active_gets_its_part_of_the_capacity():
    pool = Driver(capacity=8, servers={"one": None, "two": None})
    pool.flood(20, "a", servers=["one"])
    pool.send("b", servers=["one"])
    assert len(pool.running) == 4


def test_headroom_is_left_for_owners():
    pool = Driver(headroom=1)
    pool.flood(9, "a")
    assert len(pool.running) == 3
    assert pool.send("b") in pool.running


@pytest.mark.parametrize(("headroom", "passes"), [(0, True), (1, False)])
def test_a_wide_borrower_may_pass_the_overcommit_but_not_take_headroom(headroom, passes):
    pool = Driver(servers={"gpu": None}, overcommit=2.5, headroom=headroom)
    pool.flood(9 - headroom, "a")
    assert (pool.send("guest", slots=3) in pool.running) is passes


def test_the_owner_furthest_below_goes_first():
    pool = Driver(shares={"a": 0.5, "b": 0.5})
    pool.send("a")
    guests = pool.flood(4, "guest")
    a, b = pool.send("a"), pool.send("b")
    assert pool.finish(guests[0]) + pool.finish(guests[1]) == [b, a]


def test_borrowers_go_by_fair_tree_rank_and_guests_last():
    pool = Driver(shares={"a": 0.1, "b": 0.1})
    pool.flood(4, "guest")
    pool.call("charge", "a", 9)
    pool.call("charge", "b", 1)
    guest, a, b = pool.send("guest"), pool.send("a"), pool.send("b")
    assert [*pool.turn_over(), *pool.turn_over(), *pool.turn_over()] == [b, a, guest]
    assert [pool.running[ticket].priority for ticket in (b, a, guest)] == [10, 20, 30]


def test_teams_share_by_weight_even_when_it_changes():
    pool = Driver(weights={"big": 3})
    pool.flood(50, "a", team="small")
    pool.flood(50, "a", team="big")
    for weights, expected in [({"big": 3}, {"big": 3, "small": 1}), ({}, {"big": 2, "small": 2})]:
        pool.call("reconfigure", replace(pool.scheduler.settings, weights=weights))
        for _ in range(8):
            pool.turn_over()
        assert Counter(ticket.team for ticket in pool.running) == expected


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("other", [{"person": "two"}, {"team": "other"}])
def test_a_flood_delays_a_colleague_by_one_turnover(slots, other):
    pool = Driver(servers={"gpu": slots})
    pool.flood(500, "a")
    single = pool.send("a", **other)
    assert pool.turn_over() == [single]


def test_interactive_goes_before_batch_and_then_by_arrival():
    pool = Driver(servers={"gpu": 1})
    pool.send("a")
    batch, first, second = pool.send("a", batch=True), pool.send("a"), pool.send("a")
    assert [*pool.turn_over(), *pool.turn_over(), *pool.turn_over()] == [first, second, batch]


def test_a_waiter_for_a_full_server_blocks_nobody():
    pool = Driver(servers=TWO)
    pool.flood(5, "a", servers=["one"])
    assert pool.send("a", servers=["two"]) in pool.running


def test_a_request_takes_at_most_one_whole_server():
    pool = Driver(servers={"one": 2, "two": 3})
    dispatch = pool.running[pool.send("a", slots=9)]
    assert (dispatch.server, dispatch.slots) == ("two", 3)


def test_freed_slots_are_kept_for_a_wide_owner():
    pool = Driver()
    pool.flood(9, "a")
    wide = pool.send("b", slots=3)
    assert [pool.turn_over() for _ in range(3)] == [[], [], [wide]]
    assert not pool.running[wide].borrowed


def test_kept_slots_are_given_out_when_the_wide_owner_leaves():
    pool = Driver()
    pool.flood(9, "a")
    wide = pool.send("b", slots=3)
    assert pool.turn_over() + pool.turn_over() == []
    assert len(pool.finish(wide)) == 2


def test_a_wide_request_crosses_again_only_once_its_debt_is_repaid():
    pool = Driver(queue_timeout=999)
    first, second = pool.flood(2, "b", slots=3)
    pool.flood(20, "a", streams=True)
    pool.wait(10)
    # It has had 20 slot-seconds too many, and repays one a second.
    started = pool.finish(first)
    assert [ticket.org for ticket in started] == ["a"] * 3
    for ticket in started:
        pool.call("answer_began", ticket)
    pool.wait(19)
    assert len(pool.turn_over()) == 1
    pool.wait(2)
    assert [pool.turn_over() for _ in range(3)] == [[], [], [second]]


@pytest.mark.parametrize("headroom", [0, 1])
@pytest.mark.parametrize("other", [{"org": "b", "person": "two"}, {"org": "b", "team": "other"}])
def test_slots_are_kept_for_a_wide_borrower_whose_turn_it_is(other, headroom):
    pool = Driver(headroom=headroom)
    pool.flood(9, "b")
    wide = pool.send(**other, slots=2)
    assert [pool.turn_over() for _ in range(2)] == [[], [wide]]


@pytest.mark.parametrize("others", [0, 20])
def test_a_persons_narrow_requests_do_not_pass_their_older_wide_one(others):
    pool = Driver()
    pool.flood(4, "a")
    wide = pool.send("a", slots=2)
    pool.flood(50, "a")
    pool.flood(others, "a", person="two", slots=2)
    started = [ticket for _ in range(8) for ticket in pool.turn_over() if ticket.person == "one"]
    assert started[0] is wide


def test_a_flood_of_every_width_is_weighed_a_few_at_a_time_and_served_in_order():
    pool = Driver(capacity=32, servers={"gpu": 32})
    pool.send("guest", slots=32)
    wide = [pool.send("guest", slots=slots) for slots in range(32, 1, -1)]
    assert len(pool.scheduler._queue.heads("guest", pool.now)) == WIDE_TICKETS_IN_VIEW
    pool.finish(wide.pop(10))
    assert [ticket for _ in wide for ticket in pool.turn_over()] == wide


@pytest.mark.parametrize(
    "sender", [{"org": "b"}, {"org": "a", "team": "other"}, {"org": "a", "person": "two"}]
)
@pytest.mark.parametrize("uses_an_idle_model", [False, True])
def test_a_long_wide_request_is_repaid_in_full(sender, uses_an_idle_model):
    pool = Driver(shares={"a": 0.8, "b": 0.2}, capacity=5, servers={"gpu": 4, "idle": 1}, queue_timeout=9999)
    first, second = pool.flood(2, **sender, slots=4, servers=["gpu"])
    pool.flood(20, "a", servers=["gpu"])
    pool.call("answer_began", first)
    pool.now += 200
    if uses_an_idle_model:
        pool.finish(pool.send(**sender, servers=["idle"]))
    pool.finish(first)
    while second not in pool.running:
        pool.now += 10
        for ticket in list(pool.running):
            pool.finish(ticket)
        pool.flood(4, "a", servers=["gpu"])
    # Siblings are due equal parts, and a is due four times as much as b.
    assert pool.now - 200 == pytest.approx(800 if sender["org"] == "b" else 200, abs=20)


def test_an_owner_takes_a_slot_that_is_kept_for_a_borrower():
    pool = Driver()
    pool.flood(9, "guest")
    wide = pool.send("guest", team="other", slots=2)
    pool.turn_over()
    assert pool.send("a") in pool.running
    assert [pool.turn_over() for _ in range(2)] == [[], [wide]]


def test_no_slot_is_kept_for_a_borrower_that_cannot_fit_beside_the_owners():
    pool = Driver()
    pool.flood(3, "a")
    pool.send("guest", slots=2)
    assert pool.send("guest", team="other") in pool.running


def test_what_a_team_used_while_nobody_else_wanted_it_is_not_held_against_it():
    pool = Driver()
    pool.flood(20, "a", team="early")
    pool.wait(100)
    pool.flood(20, "a", team="late")
    for _ in range(4):
        pool.turn_over()
    assert Counter(ticket.team for ticket in pool.running) == {"early": 2, "late": 2}


def test_a_team_saves_up_only_so_much_while_it_waits_for_another_model():
    pool = Driver(capacity=5, shares={"a": 1}, servers={"small": 1, "large": 4}, queue_timeout=9999)
    pool.flood(2, "a", team="saver", servers=["small"])
    pool.flood(500, "a", servers=["large"])

    def teams_served(turns):
        for _ in range(turns):
            pool.wait(1)
            oldest = next(ticket for ticket in pool.running if ticket.servers == ["large"])
            yield from (ticket.team for ticket in pool.finish(oldest))

    assert set(teams_served(200)) == {"lab"}
    pool.flood(100, "a", team="saver", servers=["large"])
    assert "lab" in teams_served(30)


def test_a_retry_leads_and_waits_for_a_server_that_it_has_not_failed_on():
    pool = Driver(servers={"one": 1, "two": 1})
    failed, other, _ = pool.send("a"), pool.send("a"), pool.send("a", servers=["two"])
    failed.avoid = ["one"]
    assert pool.requeue(failed) == []
    assert pool.finish(other) == [failed]


def test_a_full_queue_sheds_the_newest_of_whoever_queued_most_for_their_share():
    pool = Driver(queue_size=6)
    pool.flood(4, "a")
    pool.flood(3, "a")
    flood = pool.flood(2, "b")
    pool.send("b", person="two")
    pool.send("a")
    assert pool.refused == {flood[-1]: Reason.SHED}


def test_the_queue_is_bounded_in_bytes():
    pool = Driver(queue_bytes=100)
    pool.flood(4, "a", size=500)
    large = pool.send("a", person="two", size=90)
    pool.flood(3, "a", size=5)
    assert pool.refused == {large: Reason.SHED}


def test_a_request_larger_than_the_whole_queue_gets_nobody_else_shed():
    pool = Driver(queue_bytes=100)
    pool.flood(4, "a")
    pool.flood(3, "guest", size=5)
    large = pool.send("a", size=101)
    assert pool.refused == {large: Reason.SHED}


def test_each_class_has_its_own_timeout():
    pool = Driver(queue_timeout=10, batch_queue_timeout=30)
    pool.flood(4, "a")
    batch, interactive = pool.send("a", batch=True), pool.send("a")
    pool.wait(29)
    assert pool.refused == {interactive: Reason.TIMEOUT}
    pool.wait(1)
    assert pool.refused[batch] is Reason.TIMEOUT


def test_capacity_follows_health_by_the_size_of_the_servers():
    pool = Driver(capacity=16, servers={"large": 12, "small": 4})
    pool.set_state("large", ServerState.DOWN)
    snapshot = pool.snapshot()
    assert (snapshot.capacity, snapshot.orgs["a"].reserved, snapshot.orgs["b"].reserved) == (4, 3, 1)


def test_waiters_are_refused_when_their_last_server_goes():
    pool = Driver(servers=TWO)
    pool.flood(4, "a")
    bound, _ = pool.send("a", servers=["one"]), pool.send("a")
    pool.set_state("one", ServerState.DOWN)
    assert pool.refused == {bound: Reason.NO_SERVER}


def test_a_server_on_trial_gets_one_request():
    pool = Driver()
    pool.set_state("gpu", ServerState.TRIAL)
    trial, *rest = pool.flood(3, "a")
    assert list(pool.running) == [trial] and pool.running[trial].trial
    assert pool.set_state("gpu", ServerState.UP) == rest


def test_a_raised_limit_lets_waiters_in():
    pool = Driver()
    tickets = pool.flood(6, "a")
    assert pool.call("reconfigure", replace(pool.scheduler.settings, servers={"gpu": 5})) == [tickets[4]]


def test_a_new_scheduler_goes_on_from_the_turns_and_usage_of_a_handover():
    old, new = Driver(servers={"gpu": 1}), Driver(servers={"gpu": 1})
    served = old.send("a", person="served")
    old.now = new.now = 60
    old.finish(served)
    old.call("charge", "b", 8)
    new.call("charge", "b", 5)
    new.call("restore", handover := old.scheduler.handover(60))
    assert new.scheduler.handover(60) == handover
    assert handover.usage == {"b": 8}
    running, _, never_served = new.send("b"), new.send("a", person="served"), new.send("a", person="other")
    assert new.finish(running) == [never_served]


@pytest.mark.parametrize(
    "other", [{"org": "b"}, {"org": "a", "team": "other"}, {"org": "a", "person": "two"}]
)
def test_whoever_was_owed_slot_time_is_still_owed_it_after_a_handover(other):
    old, new = (Driver(shares={"a": 0.5, "b": 0.5}, reclaim_after=99) for _ in range(2))
    old.flood(8, "a")
    old.send(**other)
    old.wait(10)
    new.call("restore", Handover(*json.loads(json.dumps(old.scheduler.handover(10)))))
    new.flood(4, "guest")
    new.flood(2, "a", slots=4)
    owed = new.flood(2, **other, slots=4)
    assert [ticket for _ in range(5) for ticket in new.turn_over()] == owed


@pytest.mark.parametrize(
    ("holder", "settings", "cause"),
    [
        ({"org": "a"}, {}, "own"),
        ({"org": "a", "person": "two"}, {}, "team"),
        ({"org": "a", "team": "other"}, {}, "org"),
        ({"org": "b"}, {}, "others"),
        ({"org": "b"}, {"capacity": 8}, "server"),
        ({"org": "a"}, {"headroom": 1}, "limit"),
    ],
)
def test_a_waiter_notes_what_it_waits_for(holder, settings, cause):
    pool = Driver(**settings)
    first, *_ = pool.flood(4, **holder)
    assert (first.waited_for, pool.send("a").waited_for) == ("", cause)


def test_slot_seconds_say_who_was_due_what_and_who_lent():
    pool = Driver(reclaim_after=99)
    pool.flood(4, "a")
    pool.wait(10)
    pool.send("b")
    pool.wait(5)
    assert pool.scheduler.drain_slot_seconds(pool.now) == {
        "a": SlotSeconds(entitled=45, received=60, borrowed=15),
        "b": SlotSeconds(entitled=5, lent=15),
    }
    assert pool.scheduler.drain_slot_seconds(pool.now) == {}
