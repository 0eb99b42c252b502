"""Outcomes as text."""

from collections.abc import Sequence

from fairshare.apportion import reservations
from fairshare.simulation.scenario import Outcome, Scenario

COUNTS = ["answered", "reclaimed", "refused"]
HEADINGS = ["organisation", "share", "received", "reserved", "slots", "first wait", *COUNTS]


def table(scenario: Scenario, outcomes: Sequence[Outcome]) -> str:
    seconds = scenario.contested
    lines = [f'"received" and "slots" are means from {seconds.start} s to {seconds.stop} s.']
    for outcome in outcomes:
        rows = [HEADINGS, *(_row(scenario, outcome, org) for org in scenario.orgs)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", f"{outcome.policy}: {_engine_summary(outcome)}"]
        for name, *figures in rows:
            cells = [name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]
            lines.append("  " + "  ".join(cells))
    return "\n".join(lines)


def _row(scenario: Scenario, outcome: Outcome, org: str) -> list[str]:
    return [
        org,
        f"{float(scenario.settings.shares.get(org, 0)):.1%}",
        f"{outcome.part(org, scenario.contested):.1%}",
        str(reservations(scenario.settings.shares, scenario.settings.capacity).get(org, 0)),
        f"{outcome.mean_running(org, scenario.contested):.1f}",
        f"{outcome.first_wait[org]:.1f} s" if org in outcome.first_wait else "never ran",
        *(str(counts[org]) for counts in (outcome.answered, outcome.reclaimed, outcome.refused)),
    ]


def _engine_summary(outcome: Outcome) -> str:
    parts = []
    if outcome.slots_busy is not None:
        parts.append(f"slots {outcome.slots_busy:.1%} busy")
    if outcome.kv_full is not None:
        parts.append(f"KV cache {outcome.kv_full:.1%} full, {outcome.preemptions.total()} preemptions")
    return ", ".join(parts)
