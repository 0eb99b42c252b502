"""What llmflow adds to a request and to a token, beside LiteLLM, the Rust routers and nginx, in one run.

docs/reference/measurements.md explains the method. Exits with 1 if a target is missed.
"""

import argparse
import itertools
import math
import operator
import statistics
import sys
import tempfile

import uvloop

from llmflow.server.open_files import allow_many_sockets
from tests.benchmarks.rig import contenders, measures, routers
from tests.benchmarks.rig.agent import agent_turn
from tests.benchmarks.rig.seed import MONTH
from tests.benchmarks.rig.upstream import TOKENS_PER_SECOND

PLANTED_DELAY = 0.002
PASSES = 3
POOL_SIZES = (256, 1024, 4096)
# The part of a core that a worker should use, which leaves room for bursts.
WORKER_LOAD = 0.7
LARGE, SHARED, UVICORN = "llmflow, 10,000 keys", "llmflow, Redis and PostgreSQL", "llmflow, uvicorn"
FUNDED = "llmflow, two grants"
ROUTERS = {"SMG": routers.smg_command, "vllm-router": routers.vllm_router_command}
# For each figure, whichever of the two has the better one.
BEST_ROUTER = "the better router"
BILLING = 'billing {\ncurrency = "EUR"\nper_gpu_hour = 2.5\ntime_zone = "Europe/Paris"\n}'

# Figure -> (heading, the factor that gives the heading's unit).
FIGURES = {
    "p50": ("Added p50, ms", 1e3),
    "p99": ("Added p99, ms", 1e3),
    "first_token": ("Added first token p50, ms", 1e3),
    "first_token_p99": ("Added first token p99, ms", 1e3),
    "agent": ("An agent's first token p50, ms", 1e3),
    "agent_p99": ("An agent's first token p99, ms", 1e3),
    "token": ("CPU a token, µs", 1e6),
    "throughput": ("Requests a second", 1),
    "delay": ("Added delay of 512 streams p99, ms", 1e3),
    "idle": ("Idle, MB", 1e-6),
    "start": ("Start-up, s", 1),
    "stream": ("Each open stream, KB", 1e-3),
    "report_stall": ("Stall during reports, ms", 1e3),
    "scim_stall": ("Stall during SCIM, ms", 1e3),
}

# (figure, whose, divided by whose if anyone's, how it must compare, with what).
PEER_TARGETS = [
    ("p50", "llmflow", "bare", operator.le, 1.4),
    ("token", "llmflow", "bare", operator.le, 1.4),
    ("p50", "llmflow", "LiteLLM", operator.le, 1 / 10),
    ("p99", "llmflow", "LiteLLM", operator.le, 1 / 10),
    ("first_token", "llmflow", "LiteLLM", operator.le, 1 / 10),
    ("token", "llmflow", "LiteLLM", operator.le, 1 / 10),
    ("throughput", "llmflow", "LiteLLM", operator.ge, 10),
    ("agent", "llmflow", "LiteLLM", operator.le, 1 / 8),
    ("idle", "llmflow", "LiteLLM", operator.le, 1 / 3),
    ("start", "llmflow", "LiteLLM", operator.le, 1 / 3),
    ("token", "llmflow", BEST_ROUTER, operator.le, 1.1),
    ("p50", "llmflow", BEST_ROUTER, operator.le, 1.3),
    ("p99", "llmflow", BEST_ROUTER, operator.le, 1.5),
    ("first_token", "llmflow", BEST_ROUTER, operator.le, 1.3),
    ("first_token_p99", "llmflow", BEST_ROUTER, operator.le, 1.5),
    ("agent", "llmflow", BEST_ROUTER, operator.le, 2),
    ("agent_p99", "llmflow", BEST_ROUTER, operator.le, 2),
    ("throughput", "llmflow", BEST_ROUTER, operator.ge, 1 / 2),
    ("delay", "llmflow", None, operator.le, 20),
    ("idle", "llmflow", None, operator.le, 125),
    ("stream", "llmflow", None, operator.le, 40),
]
VARIANT_TARGETS = [
    ("p50", SHARED, "LiteLLM", operator.le, 1 / 6),
    ("report_stall", LARGE, None, operator.le, 100),
    ("scim_stall", LARGE, None, operator.le, 100),
]
SIZE_TARGETS = [("p50", LARGE, "llmflow", operator.le, 1.1)]


class Results(dict):
    def note(self, figure, name, value):
        self.setdefault(name, {})[figure] = value * FIGURES[figure][1]

    def print_figures(self):
        print("| |", " | ".join(self), "|\n" + "|---" * (len(self) + 1) + "|")
        for figure, (heading, _) in FIGURES.items():
            cells = [_rounded(figures[figure]) if figure in figures else "" for figures in self.values()]
            if any(cells):
                print(f"| {heading} |", " | ".join(cells), "|")

    def print_workers(self):
        seconds_a_token = self[SHARED]["token"] / FIGURES["token"][1]
        print("\n| Streams | Cores | Workers |\n|---|---|---|")
        for streams in POOL_SIZES:
            cores = streams * TOKENS_PER_SECOND * seconds_a_token
            print(f"| {streams:,} | {cores:.1f} | {math.ceil(cores / WORKER_LOAD)} |")

    def figure_of(self, name, figure):
        if name != BEST_ROUTER:
            return self[name][figure]
        return (max if figure == "throughput" else min)(self[router][figure] for router in ROUTERS)

    def check(self, targets):
        print("\n| Target | Measured | Bound | |\n|---|---|---|---|")
        verdicts = []
        for figure, name, other, holds, bound in targets:
            value = self[name][figure] / (self.figure_of(other, figure) if other else 1)
            verdicts.append(holds(value, bound))
            what = f"{FIGURES[figure][0]}: {name}{f' / {other}' if other else ''}"
            print(f"| {what} | {value:.3g} | {bound:.3g} | {'met' if verdicts[-1] else 'MISSED'} |")
        return all(verdicts)


def _rounded(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


async def measure_latency(results, rig, everyone, rounds):
    """One of `everyone` must be the bare pass-through, which the control is compared with."""
    control = rig.bare("control", PLANTED_DELAY)
    added = await measures.added_latency(rig.direct, [*everyone, control], rounds)
    detected = added.pop("control")[0] - added["bare"][0]
    print(f"\nControl: a planted {PLANTED_DELAY * 1e3:g} ms was measured as {detected * 1e3:.2f} ms.\n")
    if not 0.8 < detected / PLANTED_DELAY < 1.4:
        sys.exit("The control failed, so this run cannot be trusted. Is something else running?")
    first = await measures.added_latency(rig.direct, everyone, rounds // 4, timing="first_token", stream=True)
    agent = await measures.added_latency(
        rig.direct, everyone, rounds // 8, timing="first_token", stream=True, **agent_turn()
    )
    figures = ("p50", "p99", "first_token", "first_token_p99", "agent", "agent_p99")
    for name in added:
        for figure, value in zip(figures, [*added[name], *first[name], *agent[name]], strict=True):
            results.note(figure, name, value)


def measure_idle(results, everyone):
    for contender in everyone:
        results.note("start", contender.name, contender.start_seconds)
        results.note("idle", contender.name, contender.resident_bytes())


async def measure_load(results, everyone):
    """The median of a few passes over all of them, since the machine's own speed drifts."""
    for figure, measure in (("token", measures.cpu_per_token), ("throughput", measures.requests_per_second)):
        passes = [[await measure(contender) for contender in everyone] for _ in range(PASSES)]
        for contender, values in zip(everyone, zip(*passes, strict=True), strict=True):
            results.note(figure, contender.name, statistics.median(values))


async def measure_delay(results, rig, everyone):
    passes = [[await measures.token_delay(each) for each in (rig.direct, *everyone)] for _ in range(PASSES)]
    direct, *others = map(statistics.median, zip(*passes, strict=True))
    for contender, delay in zip(everyone, others, strict=True):
        results.note("delay", contender.name, delay - direct)


async def measure_stalls(results, large):
    report = f"/admin/spend?from={MONTH[0]}&to={MONTH[1]}&group_by=key&format=csv"
    results.note(
        "report_stall", LARGE, await measures.longest_stall(large, lambda: large.admin("GET", report))
    )
    numbers = itertools.count()

    def push_user():
        user = {
            "schemas": ["urn:ietf:params:scim:schemas:core:2.0:User"],
            "userName": f"member-{next(numbers)}",
        }
        large.admin("POST", "/scim/v2/Users", user)

    results.note("scim_stall", LARGE, await measures.longest_stall(large, push_user))


async def compare_peers(results, rig, rounds):
    light = [
        rig.until_pausable(rig.llmflow()),
        *(rig.router(name, command) for name, command in ROUTERS.items()),
    ]
    everyone = [*light, rig.litellm(), rig.bare(), rig.featureless(), rig.nginx()]
    measure_idle(results, everyone)
    await measure_latency(results, rig, everyone, rounds)
    await measure_load(results, everyone)
    await measure_delay(results, rig, [*light, *everyone[-2:]])
    # On a new process, which has no memory left over from the load.
    fresh = rig.until_pausable(rig.llmflow("fresh"))
    results.note("stream", "llmflow", await measures.memory_per_stream(fresh))
    results.print_figures()
    return results.check(PEER_TARGETS)


async def compare_variants(results, rig, rounds):
    """Apart from the peers, whose slowest requests would be those that met four gateways' background work."""
    ours = [
        rig.llmflow(),
        large := rig.large_llmflow(),
        rig.shared_llmflow(),
        rig.llmflow(UVICORN, uvicorn=True),
    ]
    await measure_latency(
        results, rig, [*map(rig.until_pausable, ours), rig.litellm(), rig.bare()], rounds // 2
    )
    measure_idle(results, ours)
    await measure_load(results, ours)
    await measure_stalls(results, large)
    results.print_figures()
    results.print_workers()
    return results.check(VARIANT_TARGETS)


async def compare_sizes(results, rig, rounds):
    """The small case against 10,000 keys and 5,000 budgets, and against choosing between a team's grants."""
    funded = rig.llmflow(FUNDED, BILLING)
    for label, amount, ends_at in (("spent", 0, "2099-01-01"), ("open", 10**6, "2100-01-01")):
        grant = {"label": label, "period": "once", "max_cost": amount, "ends_at": ends_at}
        funded.admin("PUT", "/admin/budgets", {"kind": "team", "name": "nlp", **grant})
    ours = map(rig.until_pausable, [rig.llmflow(), rig.large_llmflow(), funded])
    await measure_latency(results, rig, [*ours, rig.bare()], rounds)
    results.print_figures()
    return results.check(SIZE_TARGETS)


def run(compare, rounds):
    with tempfile.TemporaryDirectory() as folder, contenders.Rig(folder) as rig:
        return uvloop.run(compare(Results(), rig, rounds))


if __name__ == "__main__":
    comparisons = {"peers": compare_peers, "variants": compare_variants, "sizes": compare_sizes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=comparisons)
    parser.add_argument("--rounds", type=int, default=3000)
    chosen = parser.parse_args()
    if chosen.only != "sizes":
        contenders.install_litellm()
    if chosen.only in (None, "peers"):
        routers.install_routers()
    allow_many_sockets()
    verdicts = [
        run(compare, chosen.rounds) for name, compare in comparisons.items() if chosen.only in (None, name)
    ]
    sys.exit(0 if all(verdicts) else 1)
