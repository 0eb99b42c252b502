"""What a rename carries to the new name."""

import asyncio
import sys
import time
from types import SimpleNamespace

import pytest
from django.utils import timezone

from accounts import audit
from accounts.actor import Actor
from accounts.identity.sso_roles import roles_for
from accounts.identity.synthetic_keys import caller_for
from accounts.models import AuditEntry, Names, Team, User
from accounts.scim.reconcile import _rules
from accounts.services import restrictions, tree
from accounts.services.rotation import _target_of
from budgets.ledger.store import store
from budgets.models import UsageRecord
from budgets.reports import spend
from budgets.reports.ranges import parse_range
from budgets.reports.rankings import largest
from budgets.reports.scope_spend import budgets_with_spend, spend_of, spending_rates
from budgets.reports.sources import Selection
from budgets.services import set_budget
from llmflow.core import config
from llmflow.core.db.queries import run_query
from proxy.declared.apply import apply
from proxy.models import SLOT_SECONDS, ShareHour
from tests.proxy.declared.conftest import (
    ALL_RENAMED,
    FILE,
    NOWHERE,
    RENAMED_MODEL,
    RENAMED_ORG,
    RENAMED_POOL,
    RENAMED_TEAM,
    edited,
)
from tests.support.accounts import OPERATOR, make_cast, make_key
from tests.support.clock import eventually
from tests.support.engine import after
from tests.support.usage import put_budget, record

NEW = {"org": "North U", "team": "language", "model": "chat-1", "pool": "h100"}
# What one answer of the test engine costs, in GPU-hours.
ANSWER = 0.00004


def test_history_reads_as_one_under_the_new_names_and_stays_as_written(load):
    cast = make_cast()
    store([record("2026-10-01T08:10", cost=7), record("2026-10-01T08:20", org="south", team="chem", cost=9)])
    load(*ALL_RENAMED)
    # The second stands for a record that waited in a spool.
    store([record("2026-10-01T08:30", cost=5, **NEW), record("2026-10-01T08:40", cost=3)])
    groups, month = list(NEW), parse_range("2026-10-01", "2026-11-01")
    for person in (cast.org_admin, cast.team_admin):
        actor = Actor.for_user(person)
        for period in (month, parse_range("2026-10-01T08:05:00Z", "2026-10-01T08:45:00Z")):
            rows = spend.report(actor, period, groups, team="language").rows
            assert [row[:5] for row in rows] == [(*NEW.values(), 3)]
        assert UsageRecord.objects.visible_to(actor).count() == 3
    (first,) = largest(Selection(OPERATOR, month), ["team"], "cost", 1)
    assert (first.names, first.amount) == ({"team": "language"}, 15)
    assert UsageRecord.objects.visible_to(Actor.for_user(cast.other_org_admin)).count() == 1
    assert UsageRecord.objects.filter(team="nlp").count() == 2


def test_every_kind_of_budget_keeps_its_spend_through_two_renames(load):
    cast = make_cast()
    tree.create_project(OPERATOR, cast.nlp, "nlp")
    key, _ = make_key(owner=cast.member)
    scopes = {"org": "north", "team": "nlp", "project": "nlp/nlp", "user": "nlp/member", "key": key.id}
    for kind, name in scopes.items():
        for model in ("", "chat"):
            set_budget(OPERATOR, kind=kind, name=name, model=model, period="month", max_cost=1)
    whose = {"key": key.id, "user_id": cast.member.pk, "project": "nlp"}
    store([record(cost=1, **whose), record(cost=1000, team="chem", org="south")])
    load(*ALL_RENAMED)
    store([record(cost=10, **whose, **NEW)])
    load(*ALL_RENAMED, '"language" { renamed_from = "nlp"', '"words" { renamed_from = "language"')
    store([record(cost=100, **whose)])
    budgets = list(budgets_with_spend(OPERATOR))
    names = ["North U", "words", "words/nlp", "words/member", key.id]
    expected = {(name, model, 111) for name in names for model in ("", "chat-1")}
    assert {(budget.name, budget.model, budget.spent) for budget in budgets} == expected
    assert len(set(spending_rates(budgets, timezone.now(), Names.load()))) == 1
    assert spend_of(["team:words"], ["month"], time.time(), Names.load()) == {"team:words": {"month": 111}}


def test_renames_that_a_kill_cut_short_are_finished_by_the_next_start(load, monkeypatch):
    store([record(cost=7, usage=7)])
    set_budget(OPERATOR, kind="team", name="nlp", model="chat", period="month", max_cost=1)
    edits = (*ALL_RENAMED, 'team "chem" {}', 'team "chem" {}\nteam "newcomer" {}', "0.75", "0.5")
    monkeypatch.setattr("proxy.declared.apply.RENAMES_AT_ONCE", 1)
    monkeypatch.setattr("proxy.declared.apply.time", SimpleNamespace(sleep=sys.exit))
    for done in (1, 2, 3):
        with pytest.raises(SystemExit):
            load(*edits)
        assert (len(Names.load().renames), budgets_with_spend(OPERATOR)[0].spent) == (done, 7)
    load(*edits)
    assert str(budgets_with_spend(OPERATOR)[0]) == "team language on chat-1"
    assert AuditEntry.objects.filter(action__regex="renamed|share_changed").count() == 5


def test_admins_keep_their_audit_entries_and_statements_and_the_chain_holds(load):
    cast = make_cast()
    make_key()
    hour = {"start": timezone.now(), "day": timezone.now().date(), **dict.fromkeys(SLOT_SECONDS, 1)}
    ShareHour.objects.create(org="north", pool="main", **hour)

    def entries(person):
        return set(AuditEntry.objects.visible_to(Actor.for_user(person)))

    before, head = {person: entries(person) for person in (cast.org_admin, cast.team_admin)}, audit.verify()
    load(*ALL_RENAMED)
    assert all(old and old < entries(person) for person, old in before.items())
    assert not entries(cast.other_org_admin) & before[cast.org_admin]
    audit.verify(head)
    ShareHour.objects.create(org="North U", pool="h100", **hour)
    (line,) = ShareHour.objects.visible_to(Actor.for_user(cast.org_admin)).totals("pool", "org")
    assert (line["pool"], line["org"], line["lent"]) == ("h100", "North U", 2)


def test_blocks_and_vault_folders_that_have_the_former_name_go_on_working(load):
    blocks = """
    sso {
      issuer       = "https://id.example"
      client_id    = "llmflow"
      redirect_url = "https://llm.example/admin/callback"
      role {
        value = "lab"
        role  = "org_admin"
        org   = "north"
      }
    }
    jwt {
      issuer   = "https://id.example"
      audience = "llmflow"
      map {
        value = "lab"
        team  = "nlp"
      }
    }
    scim {
      token_file = "master.key"
      group "lab" { team = "nlp" }
    }
    vault {
      address    = "https://vault.example"
      token_file = "master.key"
    }
    key_rotation { vault_prefix = "secret/keys" }
    """
    load(*RENAMED_ORG, *RENAMED_TEAM, extra=blocks)
    active, claims = config.current(), {"iss": "https://id.example", "sub": "1", "groups": ["lab"]}
    assert roles_for(None, User.objects.create(name="newcomer"), claims) == {("org_admin", "North U", "")}
    assert caller_for(active.jwt, claims | {"preferred_username": "ada"}).team == "language"
    assert [granted.team.name for granted in _rules(active)[None, "lab"]] == ["language"]
    assert _target_of(make_key("language")[0], "vault:secret/keys/nlp/app#key")


@pytest.mark.parametrize(
    ("edits", "terms"),
    [
        (RENAMED_ORG, {"kind": "org", "name": "north"}),
        (RENAMED_TEAM, {}),
        (RENAMED_MODEL, {"model": "chat"}),
    ],
)
async def test_a_request_that_runs_through_a_rename_spends_from_the_same_budget(
    gateway, engine, reload, edits, terms
):
    await put_budget(gateway, 1.5 * ANSWER, **terms)
    await gateway.chat()
    engine.reply = after(gate := asyncio.Event())
    running = gateway.chat()
    await eventually(lambda: engine.running)
    await reload(*edits)
    gate.set()
    assert (await running).status == 200
    assert (await gateway.chat()).error["code"] == "insufficient_quota"
    await gateway.records()
    (budget,) = (await gateway.admin("GET", "budgets")).json()["data"]
    assert (budget["spent"], (budget["model"] or budget["name"]) in NEW.values()) == (2 * ANSWER, True)


@pytest.mark.parametrize("has_reloaded", [True, False])
async def test_a_replica_keeps_lists_shares_and_usage_whether_or_not_it_has_reloaded(
    gateway, engine, reload, has_reloaded
):
    def restrict():
        team = Team.objects.get(name="nlp")
        restrictions.set_models(OPERATOR, team, ["chat"])
        restrictions.set_allowlist(OPERATOR, team.org, ["127.0.0.1"])

    await run_query(restrict)
    await put_budget(gateway, 1.5 * ANSWER, model="chat")
    await gateway.chat()
    if has_reloaded:
        await reload(*ALL_RENAMED)
    else:
        text = edited(FILE, NOWHERE, engine.url, *ALL_RENAMED)
        await run_query(apply, config.loads(text, config.current().path))
    assert (await gateway.chat(client="192.0.2.1")).status == 403
    served = await gateway.chat()
    assert (served.status, served.headers["x-llmflow-borrowed"]) == (200, "false")
    assert (await gateway.chat()).error["code"] == "insufficient_quota"
    (pool,) = (await gateway.admin("GET", "fairshare")).json()["data"]
    shares = {org["org"]: (org["reserved"], org["usage"]) for org in pool["orgs"]}
    assert shares == {"North U": (3, pytest.approx(2 * ANSWER, rel=1e-3)), "south": (1, 0)}
    first, *_ = await gateway.records()
    assert NEW.items() <= (await gateway.admin("GET", f"requests/{first.id}")).json().items()


async def test_fair_share_usage_is_read_back_after_a_rename_and_a_restart(gateway, start_gateway, engine):
    await gateway.chat()
    text = edited(FILE, NOWHERE, engine.url, *RENAMED_ORG, *RENAMED_POOL)
    restarted = await start_gateway(base=text)
    (pool,) = (await restarted.admin("GET", "fairshare")).json()["data"]
    usage = {org["org"]: org["usage"] for org in pool["orgs"]}
    assert (pool["pool"], usage["North U"]) == ("h100", pytest.approx(ANSWER, rel=1e-2))
