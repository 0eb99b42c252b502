"""The simulated cases that the tests run with one seed, and `tests.benchmarks.simulated_shares` with ten."""

from dataclasses import replace

from fairshare.settings import Settings
from fairshare.simulation.scenario import Load, Scenario

# Answers of about one second, and of about thirty. Unless a load says so, they take four.
SHORT, LONG = 36, 1200
SHARES = {"a": 0.8125, "b": 0.1875}
BOTH = (Load("a", 64), Load("b", 64, start=20))
ONE, TWO = {"gpu": 16}, {"first": 8, "second": 8}


def scenario(shares, *loads, servers=ONE, weights=None, seconds=300, **more):
    settings = Settings(capacity=16, shares=shares, servers=servers, weights=weights or {})
    known = [name for name, limit in servers.items() if limit]
    return Scenario(settings=settings, loads=loads, llamacpp=known, seconds=seconds, **more)


def uneven_pool(engine, loads=BOTH, seconds=300):
    """16 slots shared 13 to 3. On vLLM, borrowers may fill what short requests leave of the KV cache."""
    fixed = engine == "llamacpp"
    settings = Settings(capacity=16, shares=SHARES, servers={"gpu": 16 if fixed else None}, overcommit=2.5)
    return Scenario(settings=settings, loads=loads, llamacpp=["gpu"] * fixed, seconds=seconds)


def with_loads(case, **changes):
    return replace(case, loads=[replace(load, **changes) for load in case.loads])


def on(model, org, team, clients=32, **more):
    return Load(org, clients, team=team, servers=(model,), **more)


UNEVEN, ALONE = {"a": 0.75, "b": 0.25}, {"a": 1}
A, B = Load("a", 32), Load("b", 32)
LAB, OTHER_LAB = Load("a", 32, team="a1"), Load("a", 32, team="a2")

# Name -> floods, and the part of all slot time that each path is due.
FLOODS = {
    "two organisations": (scenario(SHARES, A, B), {("b",): 0.1875}),
    "a 3% share": (
        scenario({"a": 0.6, "b": 0.37, "c": 0.03}, A, B, Load("c", 32)),
        {("a",): 0.6, ("b",): 0.37, ("c",): 0.03},
    ),
    "n = 8": (scenario(UNEVEN, A, Load("b", 4, slots=8)), {("b",): 0.25}),
    "teams by weight": (
        scenario(
            UNEVEN, LAB, OTHER_LAB, Load("a", 32, team="a3"), B, weights={"a1": 5, "a2": 1.5, "a3": 0.5}
        ),
        {("a", "a1"): 0.75 * 5 / 7, ("a", "a2"): 0.75 * 1.5 / 7, ("a", "a3"): 0.75 * 0.5 / 7},
    ),
    "a team with n = 8": (
        scenario(ALONE, LAB, Load("a", 4, team="a2", slots=8), weights={"a1": 3}),
        {("a", "a2"): 0.25},
    ),
    "people": (
        scenario(
            UNEVEN,
            *(Load("b", 4 * size, person=f"p{size}") for size in (1, 2, 8)),
            A,
        ),
        {("b", "", f"p{size}"): 0.25 / 3 for size in (1, 2, 8)},
    ),
    "a person with n = 4": (
        scenario(UNEVEN, Load("a", 32, person="p"), Load("a", 8, person="q", slots=4), B),
        {("a", "", "p"): 0.375, ("a", "", "q"): 0.375},
    ),
    "a lab on another model": (
        scenario(
            {"a": 0.25, "b": 0.75},
            on("first", "a", "a1"),
            on("second", "a", "a2"),
            on("first", "b", "b1"),
            on("second", "b", "b1"),
            servers=TWO,
        ),
        {("a", "a1"): 0.125, ("a", "a2"): 0.125},
    ),
    "no max_active and no priorities": (
        scenario(UNEVEN, Load("a", 16), Load("b", 64), servers={"gpu": None}, opaque=["gpu"]),
        {("b",): 0.25},
    ),
}

QUIET = Load("a", 1, team="quiet", start=5, answer_tokens=SHORT)
LONG_LAB = replace(LAB, answer_tokens=LONG)

# Name -> a pool that is full when the last load, which is quiet, arrives.
STARVED = {
    "an owner behind streams": scenario(UNEVEN, replace(B, answer_tokens=LONG, streams=True), QUIET),
    "an owner, with no max_active and no priorities": scenario(
        UNEVEN, Load("b", 64, answer_tokens=LONG), QUIET, servers={"gpu": None}, opaque=["gpu"]
    ),
    "a 3% share": scenario(
        {"a": 0.03, "b": 0.6, "c": 0.37},
        *(Load(org, 32, answer_tokens=SHORT) for org in "bc"),
        QUIET,
    ),
    "a 3% share behind streams": scenario(
        {"a": 0.03, "b": 0.6, "c": 0.37},
        *(Load(org, 32, answer_tokens=LONG, streams=True) for org in "bc"),
        QUIET,
    ),
    "a lab with n = 2": scenario(UNEVEN, replace(LAB, answer_tokens=SHORT), replace(QUIET, slots=2)),
    "a lab behind plain requests": scenario(UNEVEN, replace(LONG_LAB, resumable=False), QUIET),
    "a lab behind streams": scenario(UNEVEN, replace(LONG_LAB, streams=True), replace(QUIET, slots=2)),
    "a person behind streams": scenario(
        UNEVEN, replace(LONG_LAB, streams=True), replace(QUIET, team="a1", person="quiet")
    ),
    "a lab on another model": scenario(
        {"a": 0.25, "b": 0.75},
        on("first", "a", "a1", answer_tokens=LONG),
        on("first", "b", "b1", answer_tokens=LONG),
        on("second", "b", "b1", answer_tokens=LONG),
        replace(QUIET, servers=("second",)),
        servers=TWO,
    ),
}

BEHIND_BATCH = {
    name: scenario(
        UNEVEN, Load(org, 32, team=team, person="batch", batch=True), replace(QUIET, clients=4), seconds=60
    )
    for name, org, team in [("its own", "a", "quiet"), ("a sibling's", "a", "a1"), ("another's", "b", "b1")]
}
