"""LiteLLM's rows are given as its database reader returns them. `test_litellm_database` reads real ones."""

from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from ipaddress import ip_address

import pytest
import time_machine
from django.core.exceptions import PermissionDenied, ValidationError
from django.db import transaction
from django.utils import timezone
from django.utils.crypto import salted_hmac

from accounts import audit
from accounts.actor import Actor
from accounts.callers import find_callers
from accounts.credentials import digest
from accounts.models import Key, Organisation, RoleBinding, Team, User
from accounts.services import keys, people, restrictions, roles, rotation, suspension, tree
from budgets import services
from budgets.models import Adjustment, Budget
from budgets.money import gpu_hours
from budgets.reports.scope_spend import with_spend
from llmflow.importers.litellm.accounts import LiteLLMAccounts
from llmflow.importers.litellm.config import Deployment, LiteLLMConfig
from llmflow.importers.litellm.database import TABLES, TABLES_WITH_BUDGETS
from llmflow.importers.report import Report
from llmflow.importers.run import run_import
from llmflow.importers.sources import ImportFailed
from llmflow.leavers.erasure import erase
from tests.support.configuration import model, pool

OPERATOR = Actor.operator()
MODELS = ("chat", "chat-big", "embed")
ALL = set(MODELS)
SOURCE = LiteLLMConfig(
    [
        Deployment("chat", {}, {"access_groups": ["general"]}),
        Deployment("chat-big", {}, {}),
        Deployment("embed", {}, {"access_groups": ["general"]}),
        Deployment("retired", {}, {}),
    ],
    aliases={"gpt-4o": "chat", "other": "chat"},
)


@pytest.fixture(autouse=True)
def _installation(db, configure):
    aliases = {"chat-big": 'aliases = ["retired", "gpt-big"]'}
    configure(
        pool(), *(model("http://gpu.example", name=name, extra=aliases.get(name, "")) for name in MODELS)
    )
    # A Wednesday.
    with time_machine.travel(datetime(2030, 5, 15, 12, tzinfo=UTC), tick=False):
        yield


def rows(key=(), team=(), org=(), user=(), secret="sk-one", **more):
    """One key, of ada in the team Lab of the organisation Uni."""
    members = [{"role": "user", "user_id": "u"}]
    token = {"token": digest(secret), "models": [], "expires": None, "user_id": "u", "team_id": "t"}
    lab = {"team_id": "t", "team_alias": "Lab", "organization_id": "o", "members_with_roles": members}
    return {name: [] for name in (*TABLES, *TABLES_WITH_BUDGETS)} | {
        "VerificationToken": [token | dict(key)],
        "TeamTable": [lab | dict(team)],
        "OrganizationTable": [{"organization_id": "o", "organization_alias": "Uni", **dict(org)}],
        "UserTable": [{"user_id": "u", "user_email": "ada@uni.example", **dict(user)}],
        **more,
    }


def member(**budget):
    return {
        "TeamMembership": [{"team_id": "t", "user_id": "u", "budget_id": "b", "spend": 4}],
        "BudgetTable": [{"budget_id": "b", **budget}],
    }


def stored(**settings):
    return [{"param_name": "general_settings", "param_value": settings}]


def apply(tables, rate=Decimal("0.5"), org="north"):
    report = Report()
    wanted = LiteLLMAccounts(tables, SOURCE, org, rate, report).wanted
    run_import(wanted, report, lambda things, name: things, apply=True)
    return report


def caller(secret="sk-one"):
    return find_callers([digest(secret)]).get(digest(secret))


def usable(secret="sk-one"):
    found = caller(secret)
    works = found and found.valid_until > timezone.now().timestamp() and not found.why_suspended
    return {name for name in MODELS if works and found.may_use(name)}


def budgets():
    found = with_spend(Budget.objects.exclude(kind="members"), timezone.now())
    return {(each.kind, each.period, gpu_hours(each.max_cost), gpu_hours(each.spent)) for each in found}


def ada():
    return User.objects.get(name="ada@uni.example")


GROUP = [{"access_group_id": "g", "access_model_names": ["embed"]}]
PROJECT = {"project_id": "p", "team_id": "t", "models": ["embed"]}


@pytest.mark.parametrize(
    ("tables", "expected"),
    [
        (rows(), ALL),
        (rows({"models": ["all-proxy-models"]}, {"models": ["chat"]}), {"chat"}),
        (rows({"models": ["all-team-models"]}, {"models": ["chat*"]}), {"chat", "chat-big"}),
        (rows({"models": ["chat", "embed"]}, {"models": ["*"]}, {"models": ["embed"]}), {"embed"}),
        (rows({"models": ["general"]}), {"chat", "embed"}),
        (rows({"models": ["gpt-4o"]}), {"chat"}),
        (rows({"models": ["gpt-4o"]}, {"models": ["chat"]}), {"chat"}),
        (rows({"models": ["gpt-4o"]}, {"models": ["other"]}), set()),
        (rows({"models": ["gpt-4o"], "aliases": {"gpt-4o": "embed"}}), set()),
        (rows({"models": ["gpt-*"]}), {"chat"}),
        (rows({"models": ["retired"]}), set()),
        (rows({"models": ["cha?*"]}), set()),
        (rows({"models": ["chat"]}, {"models": ["embed"]}), set()),
        (rows({"models": ["chat"], "access_group_ids": ["g"]}, AccessGroupTable=GROUP), {"chat", "embed"}),
        (rows({"aliases": {"chat-big": "chat"}}), {"chat", "embed"}),
        (rows({"project_id": "p"}, ProjectTable=[PROJECT]), {"embed"}),
        (rows(**member(allowed_models=["chat"])), {"chat"}),
        (rows(user={"models": ["no-default-models"]}), ALL),
        (rows({"team_id": None}, user={"models": ["no-default-models", "chat"]}), set()),
        (rows({"team_id": None}, user={"models": ["embed"]}), {"embed"}),
        (rows({"blocked": True}), set()),
        (rows(team={"blocked": True}), set()),
        (rows({"project_id": "p"}, ProjectTable=[PROJECT | {"blocked": True}]), set()),
        (rows({"expires": "2030-05-15T11:59:00"}), set()),
        (rows({"expires": "2030-05-15T12:01:00"}), ALL),
        (rows(user={"metadata": '{"scim_active": false}'}), set()),
        (rows(user={"user_role": "proxy_admin_viewer"}), set()),
        (rows({"allowed_routes": ["/embeddings"]}), set()),
        (rows({"allowed_routes": ["llm_api_routes"]}), ALL),
        (rows(team={"tpm_limit": 0}), set()),
        (rows({"agent_id": "a"}), set()),
        (rows({"team_id": None}, Config=stored(personal_key_model_access_from_teams=True)), set()),
        (rows({"team_id": "deleted"}), set()),
        (rows({"team_id": "litellm-dashboard"}), set()),
    ],
)
def test_a_key_may_use_no_more_than_it_could(tables, expected):
    apply(tables)
    assert usable() == expected


@pytest.mark.parametrize(
    "entry",
    [
        {"model_name": "x", "model_info": {"team_id": "other", "team_public_model_name": "chat-big"}},
        {"model_name": "chat-big", "model_info": {"team_id": "other", "team_public_model_name": "x"}},
        {"model_name": "chat-big", "blocked": True},
    ],
)
def test_a_model_that_was_blocked_or_another_teams_own_is_out_of_reach(monkeypatch, entry):
    monkeypatch.setattr(SOURCE, "deployments", SOURCE.deployments[:1])
    apply(rows(ProxyModelTable=[entry]))
    assert usable() == {"chat", "embed"}


def test_a_wildcard_catches_no_model_that_litellm_never_had(monkeypatch):
    monkeypatch.setattr(SOURCE, "deployments", SOURCE.deployments[:1])
    apply(rows({"models": ["chat*"]}))
    assert usable() == {"chat"}


def test_a_key_gets_the_lowest_limit_over_it_and_its_teams_admin_cannot_lift_its_terms():
    key = {"rpm_limit": 60, "tpm_limit": 10**12, "models": ["chat"], "expires": "2031-01-01T00:00:00"}
    team = {"rpm_limit": 100, "members_with_roles": [{"role": "admin", "user_email": "ADA@uni.example"}]}
    report = apply(
        rows(
            key | {"metadata": {"model_tpm_limit": {"chat": 900, "embed": 1}}},
            team,
            **member(max_parallel_requests=2),
        )
    )
    assert caller().limits == (60, 900, 2)
    assert [bucket.limits.rpm for bucket in caller().buckets if bucket.is_shared] == [100]
    assert any("team Lab" in subjects for subjects in report.notes.values())
    lead, imported = Actor.for_user(ada()), Key.objects.get()
    for lift in ({"rpm": 61}, {"expires_at": None}):
        with pytest.raises(ValidationError, match="not lift it"):
            keys.edit_key(lead, imported, **lift)
    with pytest.raises(ValidationError, match="not lift it"):
        restrictions.set_models(lead, imported, [])


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ({}, (7, None)),
        ({"model_max_budget": {"chat": {"rpm_limit": 9, "tpm_limit": 90}}}, (9, 90)),
        ({"metadata": {"model_itpm_limit": {"chat": 80}}}, (7, 80)),
        ({"models": ["embed"]}, (None, None)),
    ],
)
def test_a_limit_on_one_model_holds_wherever_it_was_written(monkeypatch, key, expected):
    monkeypatch.setitem(SOURCE.deployments[0].parameters, "default_api_key_rpm_limit", 7)
    apply(rows(key))
    assert caller().limits[:2] == expected


def test_keys_work_only_from_the_addresses_that_litellm_allowed(monkeypatch):
    def let_in():
        return [last for last in (1, 2, 3) if caller().may_call_from(ip_address(f"192.0.2.{last}"))]

    # LiteLLM compares addresses as text, so a prefix lets nobody in.
    monkeypatch.setitem(SOURCE.settings, "allowed_ips", ["192.0.2.1", "192.0.2.2", "192.0.2.0/24"])
    apply(rows({"team_id": None}))
    assert let_in() == [1, 2]
    apply(rows({"team_id": None}, Config=stored(allowed_ips=["192.0.2.2", "192.0.2.3"])))
    assert let_in() == [2]
    with pytest.raises(ImportFailed, match="none of the addresses"):
        apply(rows({"team_id": None}, Config=stored(allowed_ips=["192.0.2.1"])))


@pytest.mark.parametrize("terms", [{"allowed_models": ["chat"]}, {"rpm_limit": 0}])
def test_a_member_cannot_make_a_key_for_models_that_they_could_not_use(terms):
    apply(rows(**member(**terms)))
    with pytest.raises(PermissionDenied):
        keys.create_key(Actor.for_user(ada()), team=Team.objects.get())


def test_a_members_new_key_has_the_rate_limit_that_every_member_had():
    apply(rows(team=DEFAULT, **member(rpm_limit=10)))
    assert keys.create_key(Actor.for_user(ada()), team=Team.objects.get())[0].rpm == 10


def test_someone_here_gains_nothing_by_having_a_users_id_as_their_name():
    namesake = people.create_user(OPERATOR, "U")
    apply(rows(user={"user_email": None, "user_role": "proxy_admin"}))
    assert not RoleBinding.objects.filter(user=namesake).exists()
    assert Key.objects.get().owner.name == "u+2"


def test_a_keys_id_is_no_test_of_a_guess_at_its_secret(settings):
    with transaction.atomic():
        apply(rows())
        first = Key.objects.get().id
        transaction.set_rollback(True)
    settings.SECRET_KEY = "another" * 8
    apply(rows())
    assert Key.objects.get().id != first


def test_keys_that_an_import_no_longer_recognises_stop_it():
    apply(rows())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("llmflow.importers.memory.salted_hmac", partial(salted_hmac, secret="another"))
        with pytest.raises(ImportFailed, match="under another secret key"):
            apply(rows())
    assert Team.objects.count() == 1


def budget(most, duration, spend=4, **more):
    return {"max_budget": most, "budget_duration": duration, "spend": spend, **more}


DEFAULT = {"metadata": {"team_member_budget_id": "b"}}
WINDOW = {"entity_type": "key", "entity_id": digest("sk-one"), "window_duration": "1d", "spend": 2}


@pytest.mark.parametrize(
    ("tables", "expected"),
    [
        (rows(budget(10, "30d"), budget(100, "1w", 20)), {("key", "month", 5, 2), ("team", "week", 50, 10)}),
        (rows(budget(10, "12h")), {("key", "day", 5, 2)}),
        (rows(budget(10, "14d")), {("key", "month", 5, 2)}),
        (rows(budget(10, None, budget_limits=[budget(90, "90d")])), {("key", "once", 5, 2)}),
        (rows(budget(10, "1d", budget_reset_at="2030-05-15T00:00:00")), {("key", "day", 5, 0)}),
        (rows(budget(0, "1d")), {("key", "day", 0, 0)}),
        (rows(budget("Infinity", "1d")), set()),
        (
            rows(
                budget(20, "1mo", 8, budget_limits='[{"budget_duration": "1d", "max_budget": 6}]'),
                BudgetWindowSpend=[WINDOW],
            ),
            {("key", "month", 10, 4), ("key", "day", 3, 1)},
        ),
        (
            rows(
                {
                    "model_max_budget": {"gpt-4o": {"budget_limit": 8, "time_period": "7d"}},
                    "model_spend": {"gpt-4o": 2},
                }
            ),
            {("key", "week", 4, 1)},
        ),
        (
            rows(org={"budget_id": "b", "spend": 6}, BudgetTable=[{"budget_id": "b", "max_budget": 8}]),
            {("org", "once", 4, 3)},
        ),
        (rows(**member(max_budget=10, budget_duration="7d")), {("user", "week", 5, 2)}),
        (rows(team=DEFAULT, BudgetTable=[{"budget_id": "b", "max_budget": 0}]), set()),
        (
            rows(
                team=DEFAULT,
                **member(max_budget=10) | {"TeamMembership": [{"team_id": "t", "user_id": "u", "spend": 4}]},
            ),
            {("user", "once", 5, 2)},
        ),
        (rows(user=budget(10, "1d")), set()),
        (
            rows(user=budget(10, "1d"), Config=stored(apply_user_budget_to_team_keys=True)),
            {("user", "day", 5, 2)},
        ),
        (rows(user={"model_max_budget": {"chat": budget(10, "1d")}}), {("user", "day", 5, 0)}),
        (
            rows(
                {"organization_id": "o"},
                {"organization_id": None},
                {"budget_id": "b", "spend": 6},
                BudgetTable=[{"budget_id": "b", "max_budget": 8}],
            ),
            {("org", "once", 4, 3), ("key", "once", 4, 3)},
        ),
        (rows({"team_id": None}, user=budget(10, "1d")), {("user", "day", 5, 2)}),
        (rows(team={"models": ["unknown"]}), {("team", "day", 0, 0)}),
    ],
)
def test_budgets_come_with_what_was_spent_once_and_bill_nobody(tables, expected):
    apply(tables)
    assert not apply(tables).changes
    assert budgets() == expected and not Adjustment.objects.exists()


def test_a_budget_on_a_models_last_name_holds_for_the_model(configure):
    configure(pool(), model("http://gpu.example", name="maker/llama"))
    apply(rows({"model_max_budget": {"llama": budget(10, "1d")}}))
    assert Budget.objects.get().model == "maker/llama"


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        (rows(budget(10, "1d")), {"rate": None}, "give --gpu-hours-per-dollar"),
        (rows(team={"organization_id": None}), {"org": ""}, "team Lab has no organisation"),
    ],
)
def test_what_is_missing_is_asked_for(tables, options, message):
    with pytest.raises(ImportFailed, match=message):
        apply(tables, **options)


def test_a_second_run_follows_what_litellm_tightened_and_not_what_it_lifted():
    apply(rows(budget(10, "30d", rpm_limit=60, tpm_limit=500, models=["chat", "embed"])))
    later = budget(8, "30d", 6, rpm_limit=30, models=["chat*"], expires="2031-01-01T00:00:00")
    report = apply(rows(later, {"team_alias": "Renamed"}, user={"user_email": "new@uni.example"}))
    assert (usable(), caller().limits, Key.objects.get().expires_at.year) == ({"chat"}, (30, 500, None), 2031)
    assert budgets() == {("key", "month", 4, 3)}
    assert any("allows more" in heading for heading in report.notes)
    assert (Team.objects.count(), User.objects.count()) == (1, 1)
    apply(rows(later | budget(20, "1d", 2)))
    assert {each[1:3] for each in budgets()} == {("month", 4), ("day", 10)}
    audit.verify()


@pytest.mark.parametrize(
    "later",
    [
        rows({"blocked": True}),
        rows({"models": ["embed"]}),
        rows({"expires": "2030-01-01T00:00:00"}),
        rows({"team_id": None}),
        rows(secret="sk-regenerated"),
        rows(team={"members_with_roles": {}}),
    ],
)
def test_a_key_that_litellm_has_since_stopped_stops_here(later):
    apply(rows({"models": ["chat"]}))
    apply(later)
    assert not usable()


@pytest.mark.parametrize(
    "stop",
    [
        lambda key: keys.revoke_key(OPERATOR, key),
        lambda key: rotation.rotate_key(OPERATOR, key),
        lambda key: suspension.suspend_key(OPERATOR, key),
        lambda key: roles.remove_role(OPERATOR, key.owner, "member", key.team),
        lambda key: people.disable_user(OPERATOR, key.owner),
        lambda key: tree.disable_team(OPERATOR, key.team),
        lambda key: tree.disable_org(OPERATOR, key.team.org),
    ],
)
def test_a_second_run_brings_back_no_key_that_was_stopped_here(stop):
    apply(rows())
    stop(Key.objects.get())
    apply(rows({"rpm_limit": 5}))
    assert not usable() and Key.objects.count() == 1


def test_a_new_key_of_someone_whose_role_was_removed_here_is_suspended():
    apply(rows())
    roles.remove_role(OPERATOR, ada(), "member", Team.objects.get())
    apply(rows(secret="sk-two"))
    assert "lost their role" in caller("sk-two").why_suspended


@pytest.mark.long
def test_an_erased_person_is_not_imported_again():
    apply(rows())
    erase(OPERATOR, ada())
    report = apply(rows(secret="sk-two"))
    assert not (User.objects.filter(name__contains="ada").exists() or RoleBinding.objects.exists())
    assert not caller("sk-two") and "ada" not in str(report.changes)


def test_what_an_admin_changed_here_stands_while_litellm_does_not_change_it():
    apply(tables := rows(budget(10, "1d", rpm_limit=60, blocked=True)))
    keys.edit_key(OPERATOR, key := Key.objects.get(), rpm=600)
    suspension.resume_key(OPERATOR, key)
    services.remove_budget(OPERATOR, kind="key", name=key.id, label="LiteLLM")
    assert not apply(tables).changes
    assert (usable(), caller().limits.rpm, budgets()) == (ALL, 600, set())


def test_a_second_litellm_leaves_the_first_alone_and_takes_over_no_team_with_keys():
    apply(rows())
    apply(rows(secret="sk-two", team={"created_at": "2029"}, org={"created_at": "2029"}))
    assert usable() == usable("sk-two") == ALL
    assert (caller().team, caller("sk-two").team, Organisation.objects.count()) == ("Lab", "Lab-Uni", 1)
