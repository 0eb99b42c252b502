"""The scheduler's promises, on simulated engines. A benchmark runs them longer, with ten seeds."""

from dataclasses import replace
from functools import cache

import pytest

from fairshare.simulation.scenario import Load, Policy
from fairshare.simulation.simulator import simulate
from tests.fairshare.scenarios import (
    BEHIND_BATCH,
    BOTH,
    FLOODS,
    SHARES,
    SHORT,
    STARVED,
    TWO,
    UNEVEN,
    scenario,
    uneven_pool,
    with_loads,
)


@pytest.mark.parametrize("name", FLOODS)
def test_floods_get_their_parts_from_the_start_and_little_is_wasted(name):
    case, due = FLOODS[name]
    result = simulate(replace(with_loads(case, answer_tokens=SHORT, streams=True), seconds=60))
    for path, part in due.items():
        assert result.fraction_received(path, range(30)) == pytest.approx(part, abs=0.04)
        assert result.fraction_received(path, range(60)) == pytest.approx(part, abs=0.01)
    assert result.fraction_lost < 0.03 and result.slots_busy > 0.94


@pytest.mark.parametrize("tokens", [160, 480])
def test_a_wide_team_does_not_take_each_of_its_turns_by_restarting_its_siblings_work(tokens):
    case, _ = FLOODS["a team with n = 8"]
    plain = with_loads(case, resumable=False, answer_tokens=tokens)
    assert simulate(replace(plain, seconds=100)).fraction_lost < 0.03


@pytest.mark.parametrize("name", STARVED)
def test_whoever_comes_to_a_full_pool_starts_by_reclaim_after(name):
    result = simulate(replace(STARVED[name], seconds=9))
    assert result.first_wait[STARVED[name].loads[-1].path] <= 2.5
    assert not result.failed


@pytest.mark.parametrize("name", BEHIND_BATCH)
def test_interactive_work_starts_at_once_and_batch_work_still_finishes(name):
    batch, interactive = (load.path for load in BEHIND_BATCH[name].loads)
    result = simulate(replace(BEHIND_BATCH[name], seconds=20))
    assert result.first_wait[interactive] == 0
    assert result.answered[batch] > 32 and not result.failed


@pytest.mark.parametrize(
    ("event", "resumable", "paused", "failed"),
    [("drains", True, 3, 0), ("drains", False, 0, 0), ("dies", True, 3, 0), ("dies", False, 0, 3)],
)
def test_streams_that_can_pause_outlive_their_server(event, resumable, paused, failed):
    load = Load("a", 6, streams=True, resumable=resumable)
    result = simulate(scenario(UNEVEN, load, servers=TWO, seconds=8, **{event: {"first": 1}}))
    assert (result.paused.total(), result.failed.total()) == (paused, failed)


@cache
def run_once(engine, loads, policy, seconds):
    return simulate(uneven_pool(engine, loads, seconds), policy)


def play(engine, loads=BOTH, policy=Policy.LLMFLOW, seconds=150):
    return run_once(engine, loads, policy, seconds)


def part_of_b(result):
    return result.fraction_received(("b",), range(20, len(result.running)))


@pytest.mark.parametrize("org", SHARES)
def test_one_organisation_alone_fills_the_pool(org):
    alone = (Load(org, 64),)
    assert play("llamacpp", alone, seconds=60).slots_busy >= 0.97
    assert play("vllm", alone, seconds=60).kv_full >= 0.95


@pytest.mark.parametrize("slots", [(1, 1), (1, 8), (4, 1)])
def test_shares_hold_with_overcommit_on_an_engine_that_honours_priorities(slots):
    loads = tuple(replace(load, slots=width) for load, width in zip(BOTH, slots, strict=True))
    assert part_of_b(play("vllm", loads, seconds=300)) == pytest.approx(SHARES["b"], abs=0.03)


def test_no_owner_is_preempted_while_a_borrower_runs():
    preemptions = play("vllm", BOTH, seconds=300).preemptions
    assert preemptions["borrower"] > 200
    assert preemptions["owner before a borrower"] == 0
    assert play("vllm", policy=Policy.NO_PRIORITIES).preemptions["owner before a borrower"] > 0


def test_without_priorities_slots_follow_the_number_of_clients():
    assert part_of_b(play("vllm", policy=Policy.NO_PRIORITIES)) == pytest.approx(0.5, abs=0.04)


def test_without_the_queue_priorities_do_nothing_on_llamacpp():
    result = play("llamacpp", policy=Policy.PRIORITIES_ONLY)
    assert part_of_b(result) == pytest.approx(0.5, abs=0.04)
    assert result.first_wait[BOTH[1].path] > 10
