"""Results as text."""

from collections.abc import Sequence

from fairshare.reservations import reservations
from fairshare.simulation.scenario import Result, Scenario, total_under
from fairshare.tickets import TreePath

COUNTS = ["answered", "paused", "restarted", "failed"]
HEADINGS = ["organisation", "share", "received", "reserved", "slots", "first wait", *COUNTS]


def table(scenario: Scenario, results: Sequence[Result]) -> str:
    seconds = scenario.contested
    lines = [f'"received" and "slots" are means from {seconds.start} s to {seconds.stop} s.']
    for result in results:
        rows = [HEADINGS, *(_row(scenario, result, path) for path in _paths(scenario))]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", f"{result.policy}: {_engine_summary(result)}"]
        for name, *figures in rows:
            cells = [name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]
            lines.append("  " + "  ".join(cells))
    return "\n".join(lines)


def _paths(scenario: Scenario) -> list[TreePath]:
    """Each organisation, and under it the teams and people that the loads name."""
    paths = {load.path[:depth] for load in scenario.loads for depth in (1, 2, 3) if load.path[depth - 1]}
    return sorted(paths, key=lambda path: (scenario.orgs.index(path[0]), path))


def _row(scenario: Scenario, result: Result, path: TreePath) -> list[str]:
    settings, name, is_org = scenario.settings, path[-1], len(path) == 1
    waits = [wait for other, wait in result.first_wait.items() if other[: len(path)] == path]
    return [
        "  " * (len(path) - 1) + name,
        f"{float(settings.shares.get(name, 0)):.1%}" if is_org else "",
        f"{result.fraction_received(path, scenario.contested):.1%}",
        str(reservations(settings.shares, settings.capacity).get(name, 0)) if is_org else "",
        f"{result.mean_running(path, scenario.contested):.1f}",
        f"{waits[0]:.1f} s" if waits else "never ran",
        *(str(total_under(path, getattr(result, count))) for count in COUNTS),
    ]


def _engine_summary(result: Result) -> str:
    parts = []
    if result.slots_busy is not None:
        parts.append(f"slots {result.slots_busy:.1%} busy")
    if result.kv_full is not None:
        parts.append(f"KV cache {result.kv_full:.1%} full, {result.preemptions.total()} preemptions")
    if result.lost:
        parts.append(f"{result.fraction_lost:.1%} of the work lost")
    return ", ".join(parts)
