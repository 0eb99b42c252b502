import pytest

from llmflow.core.config.schema import Health
from proxy.engines.breaker import Breaker, Cause, State


@pytest.fixture
def breaker():
    return Breaker(Health(failure_threshold=3, cooldown=30))


def test_only_failed_connections_in_a_row_open_it(breaker):
    for _ in range(2):
        breaker.request_succeeded(was_trial=False)
        breaker.connection_failed()
        breaker.connection_failed()
    assert breaker.state is State.CLOSED
    breaker.connection_failed()
    assert breaker.state is State.OPEN


@pytest.mark.parametrize("fail", [Breaker.check_failed, Breaker.connection_failed])
def test_an_outage_that_a_check_can_see_is_over_when_one_passes(breaker, fail):
    states = []
    for _ in range(3):
        fail(breaker)
        states.append(breaker.state)
    breaker.check_passed()
    assert [*states, breaker.state] == [State.CLOSED, State.CLOSED, State.OPEN, State.CLOSED]


@pytest.mark.parametrize("cause", [Cause.FAILING, Cause.STALLED, Cause.WRONG_MODEL])
def test_a_passing_check_excuses_no_fault_that_it_cannot_see(breaker, cause):
    breaker.open(cause, 0)
    breaker.check_failed()
    breaker.check_passed()
    assert (breaker.state, breaker.cause) == (State.OPEN, cause)


def test_a_trial_follows_the_cooldown_and_only_its_own_success_closes_it(breaker):
    breaker.open(Cause.FAILING, 0)
    breaker.try_after_cooldown(29)
    assert breaker.state is State.OPEN
    breaker.try_after_cooldown(30)
    breaker.request_succeeded(was_trial=False)
    assert breaker.state is State.TRIAL
    breaker.request_succeeded(was_trial=True)
    assert breaker.state is State.CLOSED


def test_a_server_that_was_seen_to_restart_need_not_wait_out_the_cooldown(breaker):
    breaker.open(Cause.FAILING, 0)
    breaker.check_failed()
    breaker.try_after_cooldown(1)
    assert breaker.state is State.TRIAL
