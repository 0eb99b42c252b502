import pytest

from llmflow.core.config.schema import Health
from proxy.engines.breaker import Breaker, State


@pytest.fixture
def breaker():
    return Breaker(Health(failure_threshold=3, cooldown=30))


def fail(breaker, times, now=0):
    for _ in range(times):
        breaker.request_failed(now)


def test_only_failures_in_a_row_open_it(breaker):
    fail(breaker, 2)
    breaker.request_succeeded(was_trial=False)
    fail(breaker, 2)
    assert breaker.state is State.CLOSED
    fail(breaker, 1)
    assert breaker.state is State.OPEN


def test_a_passing_check_does_not_excuse_failed_requests(breaker):
    for now in range(3):
        breaker.request_failed(now)
        breaker.check_passed(now)
    assert breaker.state is State.OPEN


def test_a_trial_follows_the_cooldown_and_its_success_closes_it(breaker):
    fail(breaker, 3)
    breaker.check_passed(29)
    assert breaker.state is State.OPEN
    breaker.check_passed(30)
    assert breaker.state is State.TRIAL
    breaker.request_succeeded(was_trial=True)
    fail(breaker, 2)
    assert breaker.state is State.CLOSED


def test_a_failed_trial_starts_another_cooldown(breaker):
    fail(breaker, 3)
    breaker.check_passed(30)
    fail(breaker, 1, now=31)
    breaker.check_passed(60)
    assert breaker.state is State.OPEN
    breaker.check_passed(61)
    assert breaker.state is State.TRIAL


def test_a_request_from_before_the_trouble_does_not_close_it(breaker):
    fail(breaker, 3)
    breaker.check_passed(30)
    breaker.request_succeeded(was_trial=False)
    assert breaker.state is State.TRIAL


def test_failed_checks_open_it_until_one_passes(breaker):
    states = []
    for _ in range(3):
        breaker.check_failed()
        states.append(breaker.state)
    breaker.check_passed(3)
    assert [*states, breaker.state] == [State.CLOSED, State.CLOSED, State.OPEN, State.CLOSED]


def test_a_server_that_was_seen_to_restart_is_back_at_once_until_its_next_failure(breaker):
    fail(breaker, 3)
    breaker.check_failed()
    breaker.check_passed(2)
    assert breaker.state is State.CLOSED
    fail(breaker, 1)
    assert breaker.state is State.OPEN
