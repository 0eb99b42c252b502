"""A pool of 16 shared 13 to 3, with 64 clients on each side."""

from functools import cache

import pytest

from fairshare.settings import Settings
from fairshare.simulation.scenario import Load, Policy, Scenario
from fairshare.simulation.simulator import simulate

SHARES = {"a": 0.8125, "b": 0.1875}
BOTH = (Load("a", 64), Load("b", 64, start=20))
ENGINES = ["vllm", "llamacpp"]


@cache
def play(engine, loads=BOTH, policy=Policy.LLMFLOW, capacity=16, seconds=400):
    fixed = engine == "llamacpp"
    settings = Settings(capacity=capacity, shares=SHARES, servers={"gpu": capacity if fixed else None})
    scenario = Scenario(settings=settings, loads=loads, llamacpp=["gpu"] * fixed, seconds=seconds)
    return simulate(scenario, policy)


def part_of_b(result):
    return result.fraction_received("b", range(20, len(result.running)))


@pytest.mark.parametrize("org", SHARES)
def test_one_organisation_alone_fills_the_pool(org):
    alone = (Load(org, 64),)
    assert play("llamacpp", alone, seconds=120).slots_busy >= 0.97
    assert play("vllm", alone, seconds=120).kv_full >= 0.95


@pytest.mark.parametrize("engine", ENGINES)
def test_two_floods_each_get_their_share(engine):
    assert part_of_b(play(engine, seconds=1200)) == pytest.approx(SHARES["b"], abs=0.01)


@pytest.mark.parametrize("engine", ENGINES)
def test_shares_hold_when_the_small_one_sends_wide_requests(engine):
    result = play(engine, (Load("a", 64), Load("b", 64, start=20, slots=8)), seconds=1200)
    assert part_of_b(result) == pytest.approx(SHARES["b"], abs=0.03)


def test_wide_requests_get_their_part_of_what_is_lent():
    result = play("vllm", (Load("a", 64, slots=4), Load("b", 64)))
    assert part_of_b(result) == pytest.approx(SHARES["b"], abs=0.03)


def test_no_owner_is_preempted_while_a_borrower_runs():
    preemptions = play("vllm", seconds=1200).preemptions
    assert preemptions["borrower"] > 1000
    assert preemptions["owner before a borrower"] == 0
    assert play("vllm", policy=Policy.NO_PRIORITIES).preemptions["owner before a borrower"] > 0


def test_nobody_holds_more_within_share_than_their_reservation():
    assert play("vllm", capacity=10, seconds=120).most_within_share == {"a": 8, "b": 2}


def test_without_priorities_slots_follow_the_number_of_clients():
    assert part_of_b(play("vllm", policy=Policy.NO_PRIORITIES)) == pytest.approx(0.5, abs=0.03)


def test_without_the_queue_priorities_do_nothing_on_llamacpp():
    result = play("llamacpp", policy=Policy.PRIORITIES_ONLY)
    assert part_of_b(result) == pytest.approx(0.5, abs=0.03)
    assert result.first_wait["b"] > 10 > 2.5 > play("llamacpp", seconds=1200).first_wait["b"]
