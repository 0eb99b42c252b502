import importlib
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.db import connection

from accounts.actor import Actor
from accounts.services import addresses, tree
from budgets import services
from budgets.alerts import channels, outbox, recipients
from budgets.ledger.store import store
from budgets.models import Alert
from budgets.money import nano
from budgets.reports.scope_spend import budgets_after
from llmflow.core import config
from tests.support.accounts import OPERATOR, PEOPLE, make_key
from tests.support.mail import relay, send_waiting  # noqa: F401 - a fixture.
from tests.support.usage import record

NOW = datetime(2030, 4, 11, tzinfo=UTC)
TEN = {"period": "month", "max_cost": 10}
TEAM = {"kind": "team", "name": "nlp"}


@pytest.fixture
def lab(cast, relay, time_machine):  # noqa: F811
    time_machine.move_to(NOW)
    for name in PEOPLE:
        addresses.prove(OPERATOR, getattr(cast, name), f"{name}@lab.example", None)
    cast.project = tree.create_project(OPERATOR, cast.nlp, "parser")
    cast.key, _ = make_key(owner=cast.member, name="notebook", expires_at=NOW + timedelta(days=5))

    def spend(hours=0, **fields):
        """Who is then mailed, and under which subject."""
        store([record(key=cast.key.id, user_id=cast.member.pk, project="parser", cost=nano(hours), **fields)])
        outbox.raise_alerts(
            budgets_after(0, 100, datetime.fromtimestamp(time.time(), UTC)), ["smtp", "webhook"]
        )
        while alert := outbox.claim("smtp"):
            channels.mail(alert, config.current())
            outbox.mark_sent(alert)
        relay.received.clear()
        send_waiting()
        return [(to.partition("@")[0], subject) for to, subject in relay.subjects()]

    cast.spend = spend
    return cast


@pytest.mark.parametrize(
    ("setter", "kind", "name", "holder", "told"),
    [
        ("team_admin", "key", None, "key notebook of member in nlp", ["member", "team_admin"]),
        ("org_admin", "user", "nlp/member", "member in nlp", ["member", "org_admin", "team_admin"]),
        ("team_admin", "members", "nlp", "member in nlp", ["member"]),
        ("org_admin", "team", "nlp", "team nlp", ["org_admin", "team_admin"]),
        ("proxy_admin", "team", "nlp", "team nlp", ["org_admin", "proxy_admin", "team_admin"]),
        ("proxy_admin", "org", "north", "organisation north", ["org_admin", "proxy_admin"]),
    ],
)
def test_those_concerned_hear_once_of_each_stage(lab, setter, kind, name, holder, told):
    services.set_budget(Actor.for_user(getattr(lab, setter)), kind=kind, name=name or lab.key.id, **TEN)
    assert lab.spend(8.9) == []
    assert lab.spend(0.1) == [(who, f"The monthly budget of {holder} is nearly spent") for who in told]
    assert lab.spend(0.5) == []
    assert lab.spend(0.5) == [(who, f"The monthly budget of {holder} is spent") for who in told]
    assert lab.spend(1) == []
    assert Alert.objects.filter(channel="webhook").count() == (0 if kind == "members" else 2)


def test_a_budget_that_is_raised_and_spent_again_is_news(lab):
    services.set_budget(Actor.for_user(lab.org_admin), **TEAM, **TEN, soft_limit=5)
    assert {subject for _, subject in lab.spend(10)} == {"The monthly budget of team nlp is spent"}
    Alert.objects.update(threshold=0)
    upgrade = importlib.import_module("budgets.migrations.0009_thresholds_of_alerts")
    upgrade.fill_in(apps, SimpleNamespace(connection=connection))
    assert lab.spend() == []
    services.increase_budget(OPERATOR, **TEAM, amount=10)
    assert [len(lab.spend(hours)) for hours in (0, 8, 2, 0)] == [0, 2, 2, 0]


def test_each_person_can_turn_off_their_own(lab):
    services.set_budget(Actor.for_user(lab.org_admin), kind="user", name="nlp/member", **TEN)
    recipients.choose_topics(lab.member, ["spent"])
    recipients.choose_topics(lab.org_admin, ["nearly_spent", "spent"])
    assert [[who for who, _ in lab.spend(hours)] for hours in (9, 1)] == [
        ["team_admin"],
        ["member", "team_admin"],
    ]


def test_a_grant_is_told_of_before_it_expires_and_again_if_it_is_extended(lab, time_machine):
    def after(days):
        time_machine.move_to(NOW + timedelta(days=days))
        return {subject for _, subject in lab.spend()}

    for end in (100, 200):
        terms = {"label": "ERC-1", "period": "once", "max_cost": 10, "ends_at": NOW + timedelta(days=end)}
        services.set_budget(OPERATOR, **TEAM, **terms)
        expiring = {"The grant ERC-1 of team nlp is about to expire"}
        assert [after(end - days) for days in (15, 13, 12, -1)] == [set(), expiring, set(), set()]


def test_alerts_of_periods_long_past_are_forgotten_but_a_grants_are_not_sent_again(lab, time_machine):
    services.set_budget(OPERATOR, **TEAM, **TEN)
    terms = {"label": "ERC-1", "period": "once", "max_cost": 10, "ends_at": NOW + timedelta(days=400)}
    services.set_budget(OPERATOR, **TEAM, **terms)
    lab.spend(10, grant="ERC-1", grants={"team:nlp": "ERC-1"})
    for days, kept in ((20, {"month", "once"}), (100, {"once"})):
        time_machine.move_to(NOW + timedelta(days=days))
        outbox.forget_old()
        assert (lab.spend(), set(Alert.objects.values_list("period", flat=True))) == ([], kept)


def test_a_scope_that_has_ended_raises_nothing(lab, time_machine):
    services.set_budget(OPERATOR, kind="key", name=lab.key.id, **TEN)
    services.set_budget(OPERATOR, kind="project", name="nlp/parser", **TEN)
    tree.disable_project(OPERATOR, lab.project)
    time_machine.shift(timedelta(days=6))
    assert (lab.spend(10), Alert.objects.count()) == ([], 0)
