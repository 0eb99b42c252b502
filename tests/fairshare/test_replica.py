"""One replica's scheduler, told of another's tickets. Organisation a owns 3 of 4 slots and b owns 1."""

import pytest

from fairshare.replica import RemoteTicket, ReplicaScheduler
from fairshare.tickets import Dispatch
from tests.fairshare.driver import Driver


@pytest.fixture
def here():
    driver = Driver()
    driver.scheduler = ReplicaScheduler(driver.scheduler.settings, driver.now)
    return driver


def remote(org, **fields):
    return RemoteTicket(
        org=org, **{"team": "lab", "person": "one"} | fields, servers=["gpu"], replica="there"
    )


def waits_there(here, org, **fields):
    here.call("note_waiting", ticket := remote(org, **fields))
    here.call("tick")
    return ticket


def runs_there(here, org, borrowed=False):
    here.call("note_running", Dispatch(ticket := remote(org), "gpu", 1, 0, borrowed, False))
    return ticket


def test_a_slot_is_left_for_a_remote_owner_and_counted_only_once_it_is_taken(here):
    first, *_ = here.flood(6, "b")
    owner = waits_there(here, "a")
    assert here.finish(first) == []
    assert (here.scheduler.expected, here.snapshot().held, here.snapshot().waiting) == ([owner], 3, 3)


def test_a_remote_turn_holds_up_no_more_than_its_own_slots(here):
    first, second, _, _, fifth, _ = here.flood(6, "b")
    waits_there(here, "a")
    assert here.finish(first) + here.finish(second) == [fifth]


def test_a_person_who_holds_slots_elsewhere_goes_after_one_who_holds_none(here):
    for _ in range(3):
        runs_there(here, "a")
    running, _, other = here.send("b"), here.send("a"), here.send("a", person="two")
    assert here.finish(running) == [other]


def test_a_borrower_here_makes_way_for_an_owner_there_and_the_slot_is_kept(here):
    *_, newest, _ = here.flood(5, "b")
    owner = waits_there(here, "a")
    here.wait(2)
    assert here.reclaimed == [newest]
    assert here.requeue(newest) + here.call("tick") == []
    assert (here.scheduler.expected, here.reclaimed) == ([owner], [newest])


def test_a_remote_borrower_whose_answer_has_begun_is_spared(here):
    *_, older, newest = (runs_there(here, "b", borrowed=number > 0) for number in range(4))
    here.scheduler.note_answer(newest)
    here.send("a")
    here.wait(2)
    assert here.reclaimed == [older]
