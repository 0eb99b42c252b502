"""A record's local day, price and grants, from the spool to the rollups."""

from datetime import date

import pytest

from budgets.ledger.lines import Place, read_lines, record_line
from budgets.ledger.store import store
from budgets.models import ScopeSpend, TeamRollup, UsageRecord
from tests.support.usage import record


def test_an_hour_that_holds_a_local_midnight_is_split_in_every_rollup(db):
    terms = {"price": 80_000_000, "currency": "INR", "grant": "DST", "grants": {"team:nlp": "DST"}}
    spooled = [
        record("2027-02-28T18:29", day="2027-02-28", cost=1, **terms),
        record("2027-02-28T18:31", day="2027-03-01", cost=2, **terms),
        # As the release wrote it, with no day of its own.
        record("2027-02-28T18:32", cost=4),
    ]
    store(
        found for line in read_lines(b"".join(map(record_line, spooled)), Place()) for found in line.records
    )
    last, first = date(2027, 2, 28), date(2027, 3, 1)
    tables = {span: TeamRollup.objects.filter(span=span) for span in ("hour", "day", "month")}
    for span, rows in (tables | {"record": UsageRecord.objects}).items():
        february = date(2027, 2, 1) if span == "month" else last
        assert list(rows.order_by("cost").values_list("day", "price", "currency", "grant")) == [
            (february, 80_000_000, "INR", "DST"),
            (first, 80_000_000, "INR", "DST"),
            (february, 0, "", ""),
        ]
    team = ScopeSpend.objects.filter(scope="team:nlp").order_by("cost")
    assert list(team.values_list("day", "grant")) == [(last, "DST"), (first, "DST"), (last, "")]


@pytest.mark.parametrize(
    ("field", "value"),
    [("day", "2027-02-30"), ("day", "20270228"), ("price", -1), ("grants", {"team:nlp": 1})],
)
def test_a_line_with_impossible_terms_is_damage(field, value):
    (line,) = read_lines(record_line(record(**{field: value})), Place())
    assert (line.records, line.damage) == ([], f'its "{field}" has an impossible value')
