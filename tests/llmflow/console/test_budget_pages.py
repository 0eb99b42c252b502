import html
import re
import time
from datetime import UTC, datetime, timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils.html import strip_tags

from accounts.actor import Actor
from accounts.models import Key, RoleBinding, Team, User
from accounts.services import tree
from budgets import services
from budgets.alerts import recipients
from budgets.asking import services as asking
from budgets.ledger.store import store
from budgets.models import Budget, BudgetRequest, ScopeSpend
from budgets.money import NANO, nano
from proxy import runtime
from proxy.errors import unavailable
from proxy.limits.caps import Cap
from proxy.limits.counters import Admission
from tests.llmflow.console.conftest import SETTINGS, errors_in
from tests.support.accounts import OPERATOR, make_key
from tests.support.usage import record

# An hour before the month ends, when no rate of the last days can empty a budget.
NOW = datetime(2030, 4, 30, 23, tzinfo=UTC)
PARIS = 'billing {\ncurrency = "EUR"\nper_gpu_hour = 2.5\ntime_zone = "Europe/Paris"\n}'
MONTHLY = {"period": "month", "max_cost": 10}
OWN = {"kind": "user", "name": "nlp/member"}


@pytest.fixture
def world(world, time_machine):
    time_machine.move_to(NOW, tick=False)
    Key.objects.filter(pk=world.key.pk).update(expires_at=None)
    world.lead = Actor.for_user(world.team_admin)
    return world


def spend(hours, when="2030-04-02T12:00", **fields):
    store([record(when, cost=nano(hours), **fields)])


def warnings_of(visitor):
    shown = visitor.get("").context
    return {warning.title: warning.detail for warning in shown["warnings"] + shown["further_warnings"]}


def text_of(response):
    return " ".join(html.unescape(strip_tags(response.text)).split())


def grant(label, first, last, **scope):
    dates = {"starts_at": NOW + timedelta(days=first), "ends_at": NOW + timedelta(days=last)}
    scope = scope or {"kind": "team", "name": "vision"}
    return services.set_budget(OPERATOR, **scope, label=label, period="once", max_cost=10, **dates)


@pytest.mark.parametrize(
    ("earlier", "just_now", "held", "verdict"),
    [
        (5, 0, 0, ("good", "On track")),
        (9.95, 0, 0, ("warn", "Nearly used up")),
        (5, 0, 5, ("warn", "The rest is held")),
        (0, 5, 0, ("warn", "Runs out at 23:59 UTC")),
        (10, 0, 0, ("bad", "Used up")),
    ],
)
def test_a_gauge_warns_from_fullness_holds_and_the_last_hour(world, earlier, just_now, held, verdict):
    spend(earlier)
    spend(just_now and just_now + 0.01, "2030-04-30T22:59")
    cap = Cap.of(world.budget, time.time())
    async_to_sync(runtime.gateway().counters.hold)(Admission("running", ()), [cap], held * NANO)
    assert world.visit().get(f"budgets/{world.budget.pk}").context["gauge"].verdict[:2] == verdict


def test_used_up_budgets_are_grouped_and_hide_no_forecast(world):
    people = User.objects.bulk_create(User(name=f"student-{number}") for number in range(30))
    RoleBinding.objects.bulk_create(RoleBinding(user=user, role="member", team=world.nlp) for user in people)
    services.set_budget(world.lead, kind="members", name="nlp", period="month", max_cost=0.3)
    store(record("2030-04-02T12:00", user_id=user.pk, cost=nano(0.3)) for user in people)
    lead = world.visit("team_admin")
    assert list(warnings_of(lead)) == [
        "30 budgets of people have nothing left",
        "Team nlp has used 90% of the budget",
    ]
    assert lead.get("budgets", kind="user", state="empty").context["listing"].paginator.count == 30


def test_a_barred_budget_and_those_of_ended_scopes_raise_no_alarm(world):
    expired, _ = make_key(name="old", expires_at=NOW + timedelta(hours=1))
    barred = services.set_budget(OPERATOR, kind="team", name="vision", period="day", max_cost=0)
    for kind, name in (("key", expired.id), ("project", "nlp/parser")):
        services.set_budget(OPERATOR, kind=kind, name=name, period="month", max_cost=1)
    spend(1, key=expired.id, project="parser")
    head = world.visit("org_admin")
    assert sum("used up" in title for title in warnings_of(head)) == 2
    Key.objects.filter(pk=expired.pk).update(expires_at=NOW)
    tree.disable_project(OPERATOR, world.project)
    assert warnings_of(head) == {}
    verdicts = [gauge.verdict.label for gauge in head.get("budgets").context["gauges"]]
    assert verdicts == ["On track", "Barred", "Out of service", "Out of service"]
    assert "resets" not in text_of(head.get(f"budgets/{barred.pk}")).lower()


def test_a_member_learns_which_budget_refuses_them_until_when_and_whom_to_ask_but_no_amount(world):
    spend(12.345)
    member = world.visit("member")
    assert warnings_of(member) == {
        "Your calls are refused by the monthly budget of team nlp": (
            "It is used up until 1 May 2030, 00:00 UTC. Ask org_admin for more."
        )
    }
    assert "Refuses your calls" in member.get("ask").text
    for path in ("", "ask", f"budgets/{world.budget.pk}/ask"):
        assert not re.search(r"12\.3|of 10", text_of(member.get(path))), path
    assert warnings_of(world.visit("other_member")) == {}
    services.set_budget(OPERATOR, kind="org", name="north", model="coder", **MONTHLY)
    assert "on coder" in member.get("ask").text
    Team.objects.filter(name="nlp").update(allowed_models=["chat"])
    assert "coder" not in member.get("ask").text


def test_a_spent_grant_is_an_alarm_only_if_no_other_stands_in(world):
    grant("first", -100, 100)
    spend(10, team="vision", grant="first", grants={"team:vision": "first"})
    head, later = world.visit("org_admin"), grant("second", -100, 5)
    assert list(warnings_of(head)) == ["Team vision has a grant that ends on 5 May"]
    later.delete()
    assert list(warnings_of(head)) == ["Team vision has no grant to spend from"]


def test_keys_of_one_name_are_told_apart_by_owner_and_team(world):
    for key in (world.key, make_key("vision", name="notebook", owner=world.colleague)[0]):
        services.set_budget(OPERATOR, kind="key", name=key.id, **MONTHLY)
    text = text_of(world.visit().get("budgets"))
    assert "notebook Key of member in nlp" in text and "notebook Key of colleague in vision" in text


def test_a_scope_is_chosen_from_those_in_ones_care_and_what_stands_is_not_replaced(world):
    def choices(visitor, **query):
        return [choice.label for choice in visitor.get("new/budget", **query).context["choices"]]

    head, lead = world.visit("org_admin"), world.visit("team_admin")
    assert choices(head, kind="team", name="NLP") == ["nlp in north"]
    assert choices(head, kind="team", name="chem") == choices(lead, kind="team") == []
    assert choices(lead, kind="user", q="coll") == ["colleague in nlp"]
    assert choices(lead, kind="key", q="member") == [f"notebook of member in nlp ({world.key})"]
    assert choices(lead, kind="project") == ["parser in nlp"]
    assert choices(world.visit(), kind="tag", q="new") == ["new, which no key has yet"]
    path = "new/budget?kind=team&name=nlp"
    assert "What stands nlp Team On track 0 of 10 a month" in text_of(head.get(path))
    assert "already" in errors_in(head.post(path, period="day", max_cost=1))["label"]
    assert head.post(path, period="day", max_cost=1, label="daily").status_code == 303
    assert sorted(Budget.objects.values_list("label", "period")) == [("", "month"), ("daily", "day")]


def test_the_forms_show_what_stands_and_save_only_what_was_changed(world):
    head, path = world.visit("org_admin"), f"budgets/{world.budget.pk}"
    head.post(f"{path}/increase", amount=100, last_day="2030-04-30")
    assert head.get(f"{path}/increase").context["form"]["amount"].value() == "100"
    head.post(f"{path}/increase", amount=1, last_day="2030-04-30")
    assert "The limit is now 11 GPU-hours, until 1 May 2030, 00:00 UTC." in head.get(path).text
    shown = head.get(f"{path}/edit").context["form"]["shown"].value()
    services.set_budget(Actor.for_user(world.org_admin), kind="team", name="nlp", period="month", max_cost=5)
    head.post(f"{path}/edit", shown=shown, period="month", max_cost=10, soft_limit=2)
    assert Budget.objects.values_list("max_cost", "soft_limit").get() == (5 * NANO, 2 * NANO)


def test_a_grants_days_are_those_of_the_billing_zone_and_its_amount_is_money_too(world, configure):
    configure(*SETTINGS, PARIS)
    head, days = world.visit("org_admin"), {"first_day": "2030-03-01", "last_day": "2032-06-30"}
    page = head.post("new/grant?kind=team&name=vision", label="ERC-1", max_cost=1000, **days)["Location"]
    made = Budget.objects.get(label="ERC-1")
    assert (made.starts_at, made.ends_at) == (
        datetime(2030, 2, 28, 23, tzinfo=UTC),
        datetime(2032, 6, 30, 22, tzinfo=UTC),
    )
    assert "0 of 1,000 (2,500.00 EUR) Last day 30 Jun 2032" in text_of(head.client.get(page))
    head.post(f"budgets/{made.pk}/edit", max_cost=2000, **days)
    head.post(f"budgets/{made.pk}/increase", amount=1, last_day=days["last_day"])
    changed = Budget.objects.get(label="ERC-1")
    assert (changed.max_cost, changed.ends_at, changed.increase_expires_at) == (
        2000 * NANO,
        made.ends_at,
        made.ends_at,
    )
    assert len(head.get(f"budgets/{made.pk}/history").context["listing"]) == 3


def test_a_request_and_its_answer_show_on_the_overviews_of_those_concerned(world, time_machine):
    budget = services.set_budget(world.lead, **OWN, **MONTHLY)
    member, lead, viewer = (world.visit(who) for who in ("member", "team_admin", "team_viewer"))
    page = member.post(f"budgets/{budget.pk}/ask", amount=2, last_day="2030-05-20", reason="<i>soon")[
        "Location"
    ]
    assert list(warnings_of(member)) == ["Your request for more is waiting"]
    assert (list(warnings_of(lead)), warnings_of(viewer)) == (["member asks for 2 GPU-hours more"], {})
    assert "&lt;i&gt;soon" in lead.client.get(page).text
    lead.post(page.removeprefix("/console/"), decision="approve", amount=3, last_day="2030-05-10")
    assert warnings_of(lead) == {}
    assert warnings_of(member) == {
        "Your request for more is approved": (
            "3 GPU-hours more on the monthly budget of member in nlp, until 11 May 2030, 00:00 UTC."
        )
    }
    time_machine.shift(timedelta(days=8))
    assert warnings_of(world.visit("member")) == {}


def test_a_person_chooses_their_alerts(world):
    member = world.visit("member")
    assert member.get("alerts").text.count(" checked") == 4
    member.post("alerts", topics=["spent"])
    assert recipients.topics_of(world.member) == ["spent"]


def test_budgets_are_shown_from_the_database_while_redis_is_down(world, monkeypatch):
    async def down(caps):
        raise unavailable("redis_unavailable", "No Redis.")

    spend(4)
    monkeypatch.setattr(runtime.gateway().counters, "balances", down)
    lead = world.visit("team_admin")
    assert all("4 of 10 a month" in text_of(lead.get(path)) for path in ("", "budgets", "teams/nlp"))
    assert "Not known while Redis" in lead.get(f"budgets/{world.budget.pk}").text


@pytest.mark.long
def test_no_budget_page_makes_more_queries_with_5000_budgets(world):
    def grow(numbers):
        people = User.objects.bulk_create(User(name=f"student-{number}") for number in numbers)
        RoleBinding.objects.bulk_create(
            RoleBinding(user=user, role="member", team=world.nlp) for user in people
        )
        services.set_budget(world.lead, kind="members", name="nlp", **MONTHLY)
        costs = {f"user:nlp/{user.pk}": (place + 9) % 12 * NANO for place, user in enumerate(people)}
        ScopeSpend.objects.bulk_create(
            ScopeSpend(scope=scope, day=NOW.date(), cost=cost) for scope, cost in costs.items()
        )
        BudgetRequest.objects.bulk_create(
            BudgetRequest(
                budget=budget, asked_by_id=budget.user_id, amount=1, expires_at=NOW + timedelta(days=1)
            )
            for budget in Budget.objects.filter(user__in=people[:600])
        )

    def queries():
        counts = {}
        for who, visitor in visitors.items():
            for path in paths:
                with CaptureQueriesContext(connection) as made:
                    assert visitor.get(path).status_code < 500
                counts[who, path] = len(made)
        return counts

    grow(range(40))
    spend(10, user_id=world.member.pk)
    own = Budget.objects.get(user=world.member)
    asked = asking.ask(Actor.for_user(world.member), own, amount=1, reason="A deadline")
    paths = [
        "",
        "budgets",
        "budgets?state=empty",
        "ask",
        "alerts",
        "budget-requests",
        f"budget-requests/{asked}",
    ]
    paths += [f"budgets/{own.pk}{page}" for page in ("", "/ask", "/edit", "/increase")]
    paths += [
        f"budgets/{own.default_id}",
        "teams/nlp",
        "new/budget?kind=user",
        "new/grant?kind=members&name=nlp",
    ]
    visitors = {who: world.visit(who) for who in ("proxy_admin", "team_admin", "member")}
    few = queries()
    grow(range(40, 5000))
    assert Budget.objects.count() > 5000
    assert {page: count for page, count in queries().items() if count > few[page]} == {}
