"""Results as text."""

from collections.abc import Sequence

from fairshare.reservations import reservations
from fairshare.simulation.scenario import Result, Scenario

COUNTS = ["answered", "reclaimed", "refused"]
HEADINGS = ["organisation", "share", "received", "reserved", "slots", "first wait", *COUNTS]


def table(scenario: Scenario, results: Sequence[Result]) -> str:
    seconds = scenario.contested
    lines = [f'"received" and "slots" are means from {seconds.start} s to {seconds.stop} s.']
    for result in results:
        rows = [HEADINGS, *(_row(scenario, result, org) for org in scenario.orgs)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", f"{result.policy}: {_engine_summary(result)}"]
        for name, *figures in rows:
            cells = [name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]
            lines.append("  " + "  ".join(cells))
    return "\n".join(lines)


def _row(scenario: Scenario, result: Result, org: str) -> list[str]:
    return [
        org,
        f"{float(scenario.settings.shares.get(org, 0)):.1%}",
        f"{result.fraction_received(org, scenario.contested):.1%}",
        str(reservations(scenario.settings.shares, scenario.settings.capacity).get(org, 0)),
        f"{result.mean_running(org, scenario.contested):.1f}",
        f"{result.first_wait[org]:.1f} s" if org in result.first_wait else "never ran",
        *(str(counts[org]) for counts in (result.answered, result.reclaimed, result.refused)),
    ]


def _engine_summary(result: Result) -> str:
    parts = []
    if result.slots_busy is not None:
        parts.append(f"slots {result.slots_busy:.1%} busy")
    if result.kv_full is not None:
        parts.append(f"KV cache {result.kv_full:.1%} full, {result.preemptions.total()} preemptions")
    return ", ".join(parts)
