from datetime import timedelta

import pytest
from django.core.exceptions import PermissionDenied
from django.utils import timezone

from accounts.actor import Actor
from accounts.models import AuditEntry, Project
from accounts.models.names import Rename
from budgets.ledger.store import store
from budgets.models import Budget
from budgets.periods import window_of
from budgets.reports.scope_spend import budgets_with_spend
from budgets.services import set_budget
from tests.support.accounts import OPERATOR, PEOPLE, make_key
from tests.support.usage import at, record

NLP = {"kind": "team", "name": "nlp"}
TERMS = NLP | {"period": "month", "max_cost": 500, "soft_limit": 400}
ADMINS = {"proxy_admin", "org_admin", "team_admin"}
VIEWERS = {"proxy_viewer", "org_viewer", "team_viewer"}


@pytest.mark.parametrize(
    ("kind", "name", "setters", "readers"),
    [
        ("tag", "grant", {"proxy_admin"}, {"proxy_admin", "proxy_viewer"}),
        ("org", "north", {"proxy_admin"}, (ADMINS | VIEWERS) - {"team_admin", "team_viewer"}),
        ("team", "nlp", ADMINS - {"team_admin"}, ADMINS | VIEWERS),
        ("project", "nlp/eval", ADMINS, ADMINS | VIEWERS),
        ("user", "nlp/member", ADMINS, ADMINS | VIEWERS | {"member"}),
        ("key", "", ADMINS, ADMINS | VIEWERS | {"member"}),
    ],
)
def test_a_budget_is_set_from_above_and_read_within(cast, kind, name, setters, readers):
    Project.objects.create(team=cast.nlp, name="eval")
    terms = {"kind": kind, "name": name or make_key(owner=cast.member)[0].id, "period": "day", "max_cost": 1}
    actors = {person: Actor.for_user(getattr(cast, person)) for person in PEOPLE}
    for person, actor in actors.items():
        if person in setters:
            set_budget(actor, **terms)
        else:
            with pytest.raises(PermissionDenied):
                set_budget(actor, **terms)
    assert {person for person, actor in actors.items() if budgets_with_spend(actor)} == readers


def test_setting_a_budget_again_keeps_its_increase_and_each_change_is_audited(master):
    store([record(cost=1_500_000_001)])
    master.put("/admin/budgets", TERMS)
    increase = NLP | {"amount": 50, "expires_at": (timezone.now() + timedelta(days=1)).isoformat()}
    for _ in range(2):
        assert master.post("/admin/budgets/increase", increase).json()["effective_limit"] == 550
    budget = master.put("/admin/budgets", TERMS | {"max_cost": 600.1}).json()
    assert (budget["effective_limit"], budget["spent"]) == (650.1, 1.500000001)
    assert [master.delete("/admin/budgets?kind=team&name=nlp&model=").status_code for _ in range(2)] == [
        204,
        404,
    ]
    entry = AuditEntry.objects.filter(action="budget.set").latest("number")
    assert (entry.team, entry.before["max_cost"], entry.after["max_cost"]) == ("nlp", "500", "600.1")


def test_bad_input_names_its_field_and_changes_nothing(master):
    bad = {
        "kind": ["lab", 1],
        "name": ["absent", "", "a\0b"],
        "model": ["absent"],
        "period": ["year"],
        "max_cost": [-1, "5", True, None, 1e300],
        "soft_limit": [501, -1],
        "max_costs": [1],
    }
    for field, value in [(field, value) for field, values in bad.items() for value in values]:
        reply = master.put("/admin/budgets", TERMS | {field: value})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, field), value
    assert not Budget.objects.exists()
    master.put("/admin/budgets", TERMS)
    for expiry in ("2001-01-01", "2999-01-01", "tomorrow", 5):
        reply = master.post("/admin/budgets/increase", NLP | {"amount": 1, "expires_at": expiry})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "expires_at")


def test_a_persons_budget_outlasts_their_rename_and_many_take_one_query(cast, django_assert_num_queries):
    for person in PEOPLE:
        set_budget(OPERATOR, kind="user", name=f"nlp/{person}", period="week", max_cost=1)
    store([record(user_id=cast.member.pk, cost=5), record(user_id=cast.member.pk, team="vision", cost=9)])
    cast.member.name = "ada"
    cast.member.save()
    with django_assert_num_queries(1):
        assert {budget.name: budget.spent for budget in budgets_with_spend(OPERATOR) if budget.spent} == {
            "nlp/ada": 5
        }


@pytest.mark.parametrize(("renames", "former_spend"), [([], 0), ([("team", "speech", "nlp")], 16)])
def test_a_budget_counts_its_own_period_and_model_with_or_without_renames(
    cast, time_machine, renames, former_spend
):
    time_machine.move_to(at("2026-10-15T12:00"))
    Rename.objects.bulk_create(Rename(kind=kind, former=old, current=new) for kind, old, new in renames)
    for period in ("day", "week", "month"):
        set_budget(OPERATOR, **NLP, label=period, period=period, max_cost=1)
    on_model = {"model": "chat", "period": "month", "max_cost": 1}
    Budget.objects.create(kind="team", scope="team:nlp", team=cast.nlp, **on_model)
    set_budget(OPERATOR, kind="tag", name="nlp", label="tag", period="month", max_cost=1)
    days = {"09-30": 32, "10-01": 1, "10-12": 2, "10-15": 4, "11-01": 64}
    store(record(f"2026-{day}T10:00", cost=cost) for day, cost in days.items())
    store([record("2026-10-15T10:00", model="coder", cost=8, tags="nlp")])
    store([record("2026-10-15T10:00", team="speech", cost=16, tags="speech")])
    spent = {budget.model or budget.label: budget.spent for budget in budgets_with_spend(OPERATOR)}
    on_team = {"day": 12, "week": 14, "month": 15, "chat": 7}
    assert spent == {name: cost + former_spend for name, cost in on_team.items()} | {"tag": 8}


@pytest.mark.parametrize(
    ("unit", "moment", "start", "end"),
    [
        ("week", "2027-01-03T23:59:59", "2026-12-28", "2027-01-04"),
        ("month", "2026-12-31T23:59:59", "2026-12-01", "2027-01-01"),
        ("month", "2028-02-01T00:00:00", "2028-02-01", "2028-03-01"),
    ],
)
def test_periods_follow_the_utc_calendar(unit, moment, start, end):
    assert window_of(unit, at(moment)) == (at(f"{start}T00:00"), at(f"{end}T00:00"))
