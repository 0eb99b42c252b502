from fairshare.tickets import Reason
from tests.fairshare.driver import Driver


def test_an_owner_gets_the_slot_of_the_newest_borrower_after_reclaim_after():
    pool = Driver()
    borrowers = pool.flood(6, "b")
    owner = pool.send("a")
    pool.wait(1.9)
    assert pool.reclaimed == []
    pool.wait(60)
    assert pool.reclaimed == [borrowers[3]]
    assert pool.requeue(borrowers[3]) == [owner]
    assert pool.finish(owner) == [borrowers[3]]


def test_the_freed_slot_goes_to_the_waiter_it_was_freed_for():
    pool = Driver()
    pool.flood(4, "guest")
    owner = pool.send("a", batch=True)
    pool.wait(2)
    pool.send("b")
    assert pool.requeue(*pool.reclaimed) == [owner]


def test_streams_in_mid_answer_are_cut_only_with_reclaim_streams():
    for cut in (False, True):
        pool = Driver(reclaim_streams=cut)
        streams = pool.flood(4, "b", streams=True)
        for stream in streams:
            pool.call("answer_began", stream)
        pool.send("a")
        pool.wait(10)
        assert pool.reclaimed == streams[-1:] * cut


def test_an_unanswered_borrower_goes_before_a_newer_stream():
    pool = Driver(reclaim_streams=True)
    plain = pool.flood(3, "b")
    pool.call("answer_began", pool.send("b", streams=True))
    pool.send("a")
    pool.wait(2)
    assert pool.reclaimed == plain[-1:]


def test_nobody_is_cancelled_unless_enough_can_be():
    pool = Driver()
    pool.flood(4, "a")
    pool.send("b", slots=2)
    pool.wait(10)
    assert pool.reclaimed == []


def test_victims_are_on_one_server_that_the_waiter_can_use():
    pool = Driver(servers={"one": 2, "two": 2})
    usable = pool.flood(2, "guest", servers=["one"])
    pool.flood(2, "guest", servers=["two"])
    owner = pool.send("a", slots=2, servers=["one"])
    pool.wait(2)
    assert set(pool.reclaimed) == set(usable)
    assert [pool.requeue(victim) for victim in usable] == [[], [owner]]


def test_a_victim_whose_answer_begins_first_is_replaced():
    pool = Driver()
    borrowers = pool.flood(4, "b", streams=True)
    pool.send("a")
    pool.wait(2)
    pool.call("answer_began", borrowers[3])
    assert pool.reclaimed == [borrowers[3], borrowers[2]]


def test_after_two_reclaims_a_request_waits_for_a_slot_within_its_share():
    pool = Driver()
    first, *_, victim = pool.flood(4, "b")
    for resumed in ([victim], []):
        owner = pool.send("a")
        pool.wait(2)
        pool.requeue(victim)
        assert pool.finish(owner) == resumed
    assert pool.finish(first) == [victim]
    assert not pool.running[victim].borrowed


def test_no_flood_sheds_a_reclaimed_request():
    pool = Driver(queue_size=1)
    *_, victim = pool.flood(4, "b")
    pool.send("a")
    pool.wait(2)
    pool.requeue(victim)
    assert pool.flood(3, "b")[1:] == list(pool.refused)


def test_on_an_unlimited_server_an_owners_silent_stream_reclaims_once():
    pool = Driver(servers={"gpu": None}, overcommit=2.5)
    borrowers = pool.flood(10, "b")
    pool.send("a", streams=True)
    pool.call("answer_began", pool.send("a", streams=True))
    pool.send("a")
    pool.wait(60)
    assert pool.reclaimed == borrowers[-1:]


def reclaimed_twice(pool):
    *_, victim = pool.flood(4, "guest")
    for _ in range(2):
        owner = pool.send("a")
        pool.wait(2)
        pool.requeue(victim)
        resumed = pool.finish(owner)
    return victim, resumed


def test_a_request_with_no_reservation_to_wait_for_borrows_again():
    victim, resumed = reclaimed_twice(Driver())
    assert resumed == [victim]


def test_a_third_reclaim_brings_no_fresh_timeout():
    pool = Driver(queue_timeout=10)
    victim, _ = reclaimed_twice(pool)
    pool.send("a")
    pool.wait(2)
    pool.requeue(victim)
    pool.wait(8)
    assert pool.refused == {victim: Reason.TIMEOUT}
