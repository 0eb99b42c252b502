"""The worst of several seeds, for each simulated case of sharing, starvation and batch work."""

import sys
from dataclasses import replace

from fairshare.simulation.scenario import Policy
from fairshare.simulation.simulator import simulate
from tests.fairshare.scenarios import BEHIND_BATCH, FLOODS, SHORT, STARVED, uneven_pool, with_loads

SEEDS = range(1, 1 + int(sys.argv[1]) if sys.argv[1:] else 11)


def runs(case, **changes):
    return [simulate(replace(case, seed=seed, **changes)) for seed in SEEDS]


def points_off(results, due):
    return max(
        100 * abs(result.fraction_received(path, range(len(result.running))) - part)
        for result in results
        for path, part in due.items()
    )


if __name__ == "__main__":
    print("| Floods | Points off, 300 s | Points off, first 30 s | Busy | Work lost |\n|---|---|---|---|---|")
    for name, (case, due) in FLOODS.items():
        steady = runs(with_loads(case, streams=True), seconds=300)
        first = runs(with_loads(case, answer_tokens=SHORT), seconds=30)
        busy, lost = min(one.slots_busy for one in steady), max(one.fraction_lost for one in steady)
        off = f"{points_off(steady, due):.2f} | {points_off(first, due):.1f}"
        print(f"| {name} | {off} | {busy:.1%} | {lost:.1%} |", flush=True)
    print("\n| Who arrives at a full pool | Starts after |\n|---|---|")
    for name, case in STARVED.items():
        waits = [one.first_wait.get(case.loads[-1].path, float("inf")) for one in runs(case, seconds=12)]
        print(f"| {name} | {max(waits):.1f} s |")
    print("\n| Whose batch work | Interactive starts after | Batch answered | Failed |\n|---|---|---|---|")
    for name, case in BEHIND_BATCH.items():
        batch, quiet = (load.path for load in case.loads)
        results = runs(case)
        wait, answered = (
            max(one.first_wait[quiet] for one in results),
            min(one.answered[batch] for one in results),
        )
        print(f"| {name} | {wait:.1f} s | {answered} | {max(one.failed.total() for one in results)} |")
    print("\n| Seed 1 | llama.cpp | vLLM |\n|---|---|---|")
    for policy in Policy:
        results = [simulate(uneven_pool(engine), policy) for engine in ("llamacpp", "vllm")]
        parts = (f"{one.fraction_received(('b',), range(20, 300)):.1%}" for one in results)
        print(f"| {policy} |", " | ".join(parts), "|")
