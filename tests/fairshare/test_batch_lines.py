from fairshare.tickets import Reason
from tests.fairshare.driver import Driver

LINE = {"batch": True, "is_line": True}


def test_a_line_gives_way_at_once_however_long_it_has_been_paused():
    pool = Driver(capacity=1, servers={"gpu": 1}, shares={"a": 1})
    (line,) = pool.streams(1, "a", **LINE)
    for times in (1, 2, 3):
        interactive = pool.send("a")
        assert pool.reclaimed == [line] * times
        assert pool.pause(line) == [interactive]
        pool.wait(3600)
        assert pool.finish(interactive) == [line]
    assert not pool.refused


def test_a_line_that_has_long_been_paused_does_not_go_out_of_turn():
    pool = Driver(shares={"a": 1})
    lines = pool.streams(4, "guest", **LINE)
    pool.flood(20, "a")
    for line in lines:
        pool.pause(line)
    pool.wait(60)
    assert [pool.turn_over()[0].org for _ in range(4)] == ["a"] * 4


def test_a_line_borrows_again_however_often_it_had_to_start_again():
    pool = Driver(capacity=2, servers={"gpu": 2}, shares={"a": 0.5, "b": 0.5})
    _, line = pool.flood(2, "b", **LINE)
    for _ in range(5):
        owner = pool.send("a")
        assert pool.requeue(line) == [owner]
        assert pool.finish(owner) == [line]


def test_waiting_lines_take_no_room_in_the_queue():
    pool = Driver(queue_size=1, queue_bytes=100)
    pool.flood(4, "a")
    pool.flood(10, "a", size=1000, **LINE)
    _, second = pool.flood(2, "a")
    assert pool.refused == {second: Reason.SHED}
