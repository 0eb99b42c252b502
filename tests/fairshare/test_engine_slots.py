import random

import pytest

from fairshare.engine_slots import IDLE_SECONDS, LATE_SECONDS
from tests.fairshare.driver import Driver


@pytest.fixture
def driver():
    return Driver(capacity=3, servers={"gpu": 3})


def send(driver, scope, conversation="talk", org="b"):
    return driver.send(org, cache_scope=scope, conversation=[conversation], engine_slots={"gpu": 3})


def answer(driver, ticket):
    """Gives its slot, and whether it could reuse what that held."""
    dispatch = driver.running[ticket]
    driver.call("prompt_was_read", ticket)
    driver.finish(ticket)
    driver.now += 1
    return dispatch.engine_slot, dispatch.may_reuse


def turn(driver, *arguments):
    return answer(driver, send(driver, *arguments))


def test_each_conversation_keeps_its_slot(driver):
    talks = ("ann", "one"), ("bob", "one"), ("ann", "two")
    assert [turn(driver, *talk) for talk in talks] == [(0, False), (1, False), (2, False)]
    assert [turn(driver, *talk) for talk in reversed(talks)] == [(2, True), (1, True), (0, True)]


def test_a_sweep_reuses_its_own_slots_and_takes_anothers_only_once_that_is_long_idle(driver):
    turn(driver, "ann")
    assert {turn(driver, "bob", str(number))[0] for number in range(9)} == {1, 2}
    driver.now += IDLE_SECONDS
    assert turn(driver, "bob", "next") == (0, False)
    assert not turn(driver, "ann")[1]


def test_a_slot_is_nobodys_until_the_engine_has_read_the_new_prompt(driver):
    driver.finish(send(driver, "ann"))
    assert not turn(driver, "ann")[1]
    assert turn(driver, "ann")[1]


def test_requests_that_keep_failing_spoil_one_slot_which_others_keep_clear_of(driver):
    turn(driver, "ann")
    for number in range(5):
        driver.finish(send(driver, "bob", str(number)))
    assert [turn(driver, scope) for scope in ("ann", "cyd", "dee")] == [(0, True), (2, False), (0, False)]


def test_nothing_is_pinned_beside_a_roaming_request_or_reused_after_it(driver):
    turn(driver, "ann")
    roaming = driver.send("a")
    assert turn(driver, "ann") == (None, False)
    answer(driver, roaming)
    assert [turn(driver, "ann")[1] for _ in range(2)] == [False, True]


def test_a_scheduler_that_takes_the_pool_back_takes_no_slot_for_anyones(driver):
    turn(driver, "ann")
    driver.scheduler.restore(driver.scheduler.handover(driver.now), driver.now)
    assert [turn(driver, "ann")[1] for _ in range(2)] == [False, True]


def test_a_request_for_the_tokenizer_disturbs_nothing(driver):
    turn(driver, "ann")
    driver.finish(driver.send("a", computes=False))
    assert turn(driver, "ann")[1]


def test_no_slot_is_owned_while_an_abandoned_roaming_request_may_still_arrive(driver):
    driver.finish(driver.send("a"))
    assert not any(turn(driver, "ann")[1] for _ in range(5))
    driver.now += LATE_SECONDS
    assert [turn(driver, "ann")[1] for _ in range(2)] == [False, True]


@pytest.mark.parametrize("news", ["prompt_was_read", "finish"])
def test_a_roaming_request_has_its_turn_but_does_not_overtake_one_that_will_reuse_a_slot(driver, news):
    turn(driver, "ann")
    warm, wide = send(driver, "ann"), driver.send("a", slots=2)
    later = send(driver, "bob")
    assert list(driver.running) == [warm]
    assert driver.call(news, warm) == [wide, later][: 1 + (news == "finish")]


def test_a_request_that_is_held_back_hears_of_its_slots_before_it_is_reclaimed(driver):
    turn(driver, "ann")
    send(driver, "ann", org="a")
    borrower = driver.send("c", slots=2)
    driver.send("a")
    assert borrower not in driver.running
    driver.wait(3)
    assert driver.reclaimed == [borrower]
    assert borrower in driver.running


@pytest.mark.parametrize("seed", range(20))
def test_in_whatever_order_requests_reach_the_engine_none_reuses_another_scopes_prompt(driver, seed):
    chance, holds, arrived, late, reuses = random.Random(seed), {}, set(), [], 0

    def arrive(dispatch):
        """Says whether the engine read the prompt, and did not refuse it."""
        nonlocal reuses
        scope, slot, is_read = dispatch.ticket.cache_scope, dispatch.engine_slot, chance.random() < 0.97
        if slot is None:
            holds[chance.randrange(3)] = scope if is_read else "from memory"
            return is_read
        if dispatch.may_reuse and dispatch.ticket in driver.running:
            assert holds[slot] == scope
            reuses += 1
        if is_read:
            holds[slot] = scope
        return is_read

    for _ in range(1000):
        driver.now += chance.uniform(0, 4)
        for due, dispatch in [each for each in late if each[0] <= driver.now]:
            late.remove((due, dispatch))
            arrive(dispatch)
        if not driver.running or (len(driver.running) < 3 and chance.random() < 0.25):
            scope = chance.choice(["ann", "bob"])
            send(driver, scope) if chance.random() < 0.97 else driver.send("b", cache_scope=scope)
            continue
        ticket, dispatch = chance.choice(list(driver.running.items()))
        if ticket not in arrived and chance.random() < 0.05:
            late.append((driver.now + chance.uniform(0, LATE_SECONDS - 4), dispatch))
            driver.finish(ticket)
        elif ticket not in arrived and arrive(dispatch):
            arrived.add(ticket)
            driver.call("prompt_was_read", ticket)
        else:
            driver.finish(ticket)
    assert reuses > 20
