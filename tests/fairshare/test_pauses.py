from dataclasses import replace

import pytest

from fairshare.servers import ServerState
from fairshare.tickets import Reason, ReclaimCause
from tests.fairshare.driver import Driver

TWO = {"one": 2, "two": 2}


@pytest.mark.parametrize("pause_streams", [True, False])
def test_an_owner_has_a_stream_paused_unless_the_pool_forbids_it(pause_streams):
    pool = Driver(pause_streams=pause_streams)
    streams = pool.streams(4, "b")
    pool.send("a")
    pool.wait(2)
    assert pool.reclaimed == streams[-1:] * pause_streams


def test_victims_are_batch_then_least_paused_then_those_that_lose_least():
    pool = Driver(shares={"a": 1}, capacity=5, servers={"gpu": 5})
    (paused_before,) = pool.streams(1, "guest")
    paused_before.paused_seconds = 1
    restarts = pool.send("guest")
    (batch,) = pool.streams(1, "guest", batch=True, prompt_tokens=50_000)
    short, long = (pool.streams(1, "guest", prompt_tokens=tokens)[0] for tokens in (100, 3000))
    pool.flood(5, "a", batch=True)
    pool.wait(2)
    assert pool.reclaimed == [batch, short, long, restarts, paused_before]


def test_a_paused_stream_goes_first_in_its_organisation_and_is_never_shed():
    pool = Driver(queue_size=0, overcommit=1)
    streams = pool.streams(4, "b")
    pool.set_state("gpu", ServerState.DOWN)
    for stream in streams:
        pool.pause(stream)
    pool.set_state("gpu", ServerState.UP)
    pool.call("reconfigure", replace(pool.scheduler.settings, capacity=1, queue_size=1))
    owner = pool.send("a")
    pool.pause(streams[0])
    pool.send("b", team="other")
    assert pool.finish(owner) + pool.finish(streams[1]) + pool.finish(streams[2]) == []
    assert pool.finish(streams[3]) == [streams[0]]
    assert not pool.refused


def test_after_max_pause_streams_take_every_second_slot_and_are_left_alone():
    pool = Driver(shares={"a": 1})
    streams = pool.streams(4, "guest")
    owners = pool.flood(20, "a")
    pool.wait(2)
    for stream in streams:
        pool.pause(stream)
    pool.wait(29)
    guest = pool.snapshot().orgs["guest"]
    assert (guest.paused, guest.debt) == (4, 8)
    assert pool.turn_over() == [owners[4]]
    pool.wait(1)
    assert [pool.turn_over()[0].org for _ in range(4)] == ["guest", "a", "guest", "a"]
    assert streams[0].paused_seconds == 30
    pool.reclaimed.clear()
    pool.wait(10)
    assert pool.reclaimed == []


def test_a_paused_stream_waits_max_pause_for_a_server():
    pool = Driver()
    first, second = pool.streams(2, "a")
    pool.set_state("gpu", ServerState.DOWN)
    pool.pause(first)
    pool.wait(10)
    pool.pause(second)
    pool.wait(29)
    assert pool.refused == {first: Reason.NO_SERVER}
    assert pool.set_state("gpu", ServerState.UP) == [second]


@pytest.mark.parametrize(
    ("change", "moves"), [({"draining": ["one"]}, True), ({"servers": {"two": 2}}, True), ({}, False)]
)
def test_streams_leave_a_draining_or_removed_server_as_another_has_room(change, moves):
    pool = Driver(servers=TWO)
    first, other, second = pool.streams(3, "a")
    pool.call("reconfigure", replace(pool.scheduler.settings, **change), states={"one": ServerState.DOWN})
    assert pool.reclaimed == [first] * moves
    pool.finish(other)
    assert (pool.reclaimed, pool.causes) == ([first, second] * moves, [ReclaimCause.MOVE] * 2 * moves)


def test_reclaimable_slots_are_lent_only_to_what_can_be_taken_back():
    pool = Driver(reclaimable_slots=2)
    pool.streams(4, "b", pausable=False)
    assert len(pool.running) == 2
    assert set(pool.streams(2, "guest")) <= set(pool.running)


@pytest.mark.parametrize("quiet", [{"team": "quiet"}, {"team": "large", "person": "quiet"}])
def test_whoever_holds_nothing_takes_from_the_sibling_that_holds_most_for_its_weight(quiet):
    pool = Driver(capacity=5, servers={"gpu": 5}, weights={"heavy": 3})
    large = pool.streams(2, "a", team="large")
    pool.streams(3, "a", team="heavy")
    first, _ = pool.flood(2, "a", **quiet)
    pool.wait(1.9)
    assert pool.reclaimed == []
    pool.wait(0.1)
    assert pool.pause(large[-1]) == [first]
    pool.wait(10)
    assert (pool.reclaimed, pool.causes) == (large[-1:], [ReclaimCause.SIBLING])


def test_a_lab_that_is_stuck_on_one_model_does_not_delay_a_newcomer_on_another():
    pool = Driver(servers=TWO)
    pool.streams(2, "a", servers=["one"], pausable=False)
    pool.streams(2, "guest", servers=["two"])
    pool.send("b", team="stuck", servers=["one"])
    pool.send("b", team="new", servers=["two"])
    pool.wait(2)
    assert pool.causes == [ReclaimCause.OWNER]


def test_a_wide_team_that_takes_turns_restarts_nobody_until_it_has_gathered_for_long():
    pool = Driver()
    first, _ = pool.flood(2, "a", team="wide", slots=3)
    pool.flood(9, "a")
    pool.call("answer_began", first)
    pool.wait(10)
    pool.finish(first)
    # It is 20 slot-seconds ahead, so its turn comes in under 5 s.
    pool.wait(30)
    assert pool.reclaimed == []
    pool.wait(5)
    assert pool.causes == [ReclaimCause.SIBLING] * 3


def test_a_sibling_is_left_a_slot():
    pool = Driver()
    pool.streams(4, "a")
    pool.send("a", team="quiet", slots=4)
    pool.wait(10)
    assert pool.reclaimed == []


@pytest.mark.parametrize(
    ("interactive", "taken"),
    [({"org": "a"}, 4), ({"org": "a", "team": "other"}, 3), ({"org": "guest"}, 1)],
)
def test_batch_work_gives_way_at_once_but_for_its_share_and_its_teams_last_slot(interactive, taken):
    pool = Driver()
    pool.flood(4, "a", batch=True)
    pool.flood(5, **interactive)
    assert pool.causes == [ReclaimCause.BATCH] * taken


def test_interactive_owners_go_first_then_batch_owners_then_borrowers_likewise():
    pool = Driver(shares={"a": 0.25, "b": 0.25}, pause_streams=False)
    pool.streams(4, "guest")
    tickets = [
        pool.send(org, batch=batch) for org, batch in [("c", True), ("d", False), ("b", True), ("a", False)]
    ]
    assert [pool.turn_over()[0] for _ in range(4)] == tickets[::-1]


def test_a_team_that_holds_nothing_gets_its_turn_with_batch_work():
    pool = Driver()
    pool.flood(20, "a")
    first, _ = pool.flood(2, "a", team="other", batch=True)
    assert [pool.turn_over()[0].batch for _ in range(3)] == [True, False, False]
    assert first not in pool.reclaimed
