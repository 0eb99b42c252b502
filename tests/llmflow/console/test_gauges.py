import time
from datetime import UTC, datetime, timedelta

import pytest
import time_machine
from asgiref.sync import async_to_sync
from django.utils.html import strip_tags

from budgets import services
from budgets.ledger.store import store
from budgets.money import NANO
from budgets.periods import DAY
from proxy import runtime
from proxy.limits.caps import Cap
from proxy.limits.counters import Admission
from tests.support.accounts import OPERATOR
from tests.support.usage import record

NOW = datetime(2030, 4, 11, tzinfo=UTC)
VISION = {"kind": "team", "name": "vision"}


@pytest.fixture
def gauge_for(world):
    """Team vision has spent 140 this month: 100 early on, and 10 a day for the last four days."""

    def gauge_for(limit, increase=0, days=0):
        budget = services.set_budget(OPERATOR, **VISION, period="month", max_cost=limit)
        if increase:
            services.increase_budget(OPERATOR, **VISION, amount=increase, expires_at=NOW + timedelta(days))
        return world.visit().get(f"budgets/{budget.pk}").context["gauge"]

    with time_machine.travel(NOW, tick=False):
        spends = {1: 100, 7: 10, 8: 10, 9: 10, 10: 10}
        store(
            record(f"2030-04-{day:02}T12:00", team="vision", cost=cost * NANO) for day, cost in spends.items()
        )
        yield gauge_for


@pytest.mark.parametrize(
    ("limit", "increase", "days", "days_left"),
    [(190, 0, 0, 5), (400, 0, 0, None), (100, 0, 0, 0), (190, 30, 15, 8), (190, 500, 6, 6), (190, 500, 2, 5)],
)
def test_a_budget_runs_out_at_the_recent_rate(gauge_for, limit, increase, days, days_left):
    gauge = gauge_for(limit, increase, days)
    assert gauge.spent == 140 * NANO
    assert gauge.runs_out_at == (None if days_left is None else NOW + timedelta(days_left))


def test_a_gauge_shows_what_the_gateway_holds_and_has_not_stored_yet(world):
    live, cap = runtime.gateway().counters, Cap.of(world.budget, time.time())
    running, ended = (Admission(name, ()) for name in ("running", "ended"))
    async_to_sync(live.hold)(running, [cap], 2 * NANO)
    async_to_sync(live.settle)(ended, 0, [cap], 3 * NANO)
    text = strip_tags(world.visit("team_viewer").get("budgets").text)
    assert "3 of 10 a month · 2 held" in text


def test_the_overview_points_out_a_budget_that_will_not_last(world, gauge_for):
    gauge_for(190)
    assert "vision runs out on 16 Apr" in world.visit("org_admin").get("").text
    gauge_for(140)
    assert "vision has used up its budget" in world.visit("org_admin").get("").text


def test_a_budget_that_runs_out_within_a_day_gives_the_time(world, gauge_for):
    gauge_for(145)
    assert "vision runs out at 12:00 UTC" in world.visit("org_admin").get("").text


@pytest.mark.parametrize(
    ("kind", "name", "model", "spent"),
    [
        ("org", "north", "", 15),
        ("team", "nlp", "coder", 2),
        ("project", "nlp/parser", "", 3),
        ("user", "nlp/colleague", "", 4),
    ],
)
def test_a_budget_leads_to_the_usage_that_counts_against_it(world, kind, name, model, spent):
    colleague = {"user_id": world.colleague.pk}
    spends = [
        {"project": "parser"},
        {"project": "parser", "model": "coder"},
        colleague,
        {"team": "vision", **colleague},
    ]
    store(record(cost=2**place * NANO, **fields) for place, fields in enumerate(spends))
    store(
        [record(finished_at=time.time() - 2 * DAY, project="parser", model="coder", cost=NANO, **colleague)]
    )
    budget = services.set_budget(OPERATOR, kind=kind, name=name, model=model, period="day", max_cost=99)
    operator = world.visit()
    shown = operator.get(f"budgets/{budget.pk}").context
    assert operator.client.get(shown["usage_url"]).context["totals"]["cost"] == shown["gauge"].spent
    assert shown["gauge"].spent // NANO == spent
