"""Every console URL against every role."""

import html
import re
from datetime import timedelta
from decimal import Decimal
from typing import NamedTuple

import pytest
from django.db import transaction
from django.urls import URLResolver, resolve
from django.utils import timezone

from accounts.actor import Actor
from accounts.models import AuditEntry
from accounts.models.keys import Reach
from accounts.services import people, rotation
from budgets.adjustments import services as adjustments
from llmflow.console import urls
from proxy.models import Notice
from tests.llmflow.console.conftest import ISSUER
from tests.support.accounts import OPERATOR, PEOPLE
from tests.support.batches import stored_batch
from tests.support.open_requests import hold_open

PROXY = {"proxy_admin"}
ORG = PROXY | {"org_admin"}
TEAM = ORG | {"team_admin"}
OWNER = TEAM | {"member"}
READERS = TEAM | {"proxy_viewer", "org_viewer", "team_viewer"}
INSIDERS = READERS | {"member"}
EVERYONE = set(PEOPLE)
OUTSIDERS = EVERYONE - INSIDERS
GRANT = {"label": "ERC-1", "max_cost": 1, "first_day": "{day}", "last_day": "{day}"}
SCHEDULE = {"every": 48, "grace_period": 1, "target": "vault:secret/keys/nlp/notebook#key"}


class Row(NamedTuple):
    path: str
    # Who may open it.
    allowed: set
    # A form that makes a change, and who may if not all who can open it.
    fields: dict | None = None
    writers: set | None = None


PUBLIC = ["/", "/console", "/console/sign-in", "/console/link/secret", "/console/static/console.css"]
# These have tests of their own for who may use them, in test_entry.py and test_playground.py.
SIGNED_IN = ["sign-out", "playground/{key}", "nowhere"]
PUBLIC += ["/console/invitation/secret", "/console/guest-link"]
LISTINGS = ["", "fair-share", "fair-share.csv", "usage", "usage.csv", "requests", "audit", "models"]
LISTINGS += ["requests.csv"]
LISTINGS += ["playground", "orgs", "teams", "people", "keys", "budgets", "running", "batches"]
ROWS = [
    *(Row(path, EVERYONE) for path in LISTINGS),
    Row("requests/{request}", INSIDERS),
    Row("new/batch", EVERYONE),
    Row("new/batch-file?key={key}", {"member"}),
    Row("batches/batch_open", INSIDERS),
    Row("batches/batch_open/cancel", OWNER, {}),
    Row("batches/batch_open/input.jsonl", {"member"}),
    Row("batches/batch_ended/delete-files", {"member"}),
    Row("servers", EVERYONE),
    Row("servers/chat/gpu1/drain", PROXY, {}),
    Row("servers/chat/gpu1/undrain", PROXY),
    Row("running/req_open/cancel", OWNER, {}),
    *(Row(path, EVERYONE) for path in ("statements", "statements.csv", "adjustments")),
    *(Row(f"statements/north/2026-10{form}", ORG | {"proxy_viewer", "org_viewer"}) for form in ("", ".csv")),
    Row("adjustments/adj_0", READERS),
    # A change needs a preview first, so test_statements.py makes it.
    *(Row(f"new/{form}", PROXY) for form in ("adjustment", "repricing")),
    Row("new/notice", PROXY, {"text": "New drivers.", "ends_at": "{tomorrow}"}),
    Row("notices/9000/remove", PROXY, {}),
    Row("new/org", PROXY, {"name": "new"}),
    *(Row(f"orgs/north{tab}", INSIDERS) for tab in ("", "/people", "/history")),
    Row("orgs/north/add-people", ORG, {"names": "newcomer", "role": "viewer", "create": "on"}),
    Row("orgs/north/allowlist", ORG, {"cidrs": "192.0.2.0/24"}),
    Row("orgs/north/disable", PROXY, {}),
    Row("orgs/former/restore", PROXY, {}),
    Row("new/team", ORG | {"other_org_admin"}, {"name": "new", "org": "north"}, ORG),
    *(Row(f"teams/nlp{tab}", INSIDERS) for tab in ("", "/people", "/keys", "/history")),
    Row("teams/nlp/add-people", TEAM, {"names": "colleague", "role": "viewer"}),
    Row("teams/nlp/add-people", TEAM, {"names": "colleague", "role": "team_admin"}, ORG),
    Row("teams/nlp/allowlist", TEAM, {"cidrs": "192.0.2.0/24"}),
    Row("teams/nlp/models", TEAM, {"models": ["chat"]}),
    Row("teams/nlp/member-limits", TEAM, {"rpm": 5}),
    Row("teams/nlp/new-project", TEAM, {"name": "new"}),
    Row("teams/nlp/disable", ORG, {}),
    Row("teams/former/restore", ORG, {}),
    *(Row(f"teams/nlp/projects/parser{tab}", INSIDERS) for tab in ("", "/history")),
    Row("teams/nlp/projects/parser/disable", TEAM, {}),
    Row("teams/nlp/projects/former/restore", TEAM, {}),
    Row("new/person", ORG | {"other_org_admin"}, {"name": "new"}),
    *(Row(f"people/colleague{tab}", READERS) for tab in ("", "/history")),
    Row("people/member/rename", PROXY, {"name": "new"}),
    Row("people/member/grant", PROXY, {"role": "proxy_viewer"}),
    Row("people/member/link", PROXY, {}),
    Row("people/member/new-token", PROXY | {"member"}, {}),
    Row("people/colleague/link-identity", PROXY, {"issuer": ISSUER, "subject": "subject-2"}),
    Row("people/member/unlink", PROXY, {}),
    Row("people/prof@north.example/confirm-name", PROXY, {}),
    Row("sign-ins", ORG | {"proxy_viewer", "other_org_admin"}),
    Row("sign-ins/seen-1", ORG | {"proxy_viewer"}),
    Row("link-requests", PROXY | {"proxy_viewer"}),
    *(Row("link-requests/link-1", PROXY, {"decision": decision}) for decision in ("confirm", "reject")),
    Row("people/member/disable", PROXY, {}),
    Row("people/member/offboard?org=north", ORG, {}),
    Row("people/member/readmit?org=north", ORG),
    Row("people/member/download", PROXY | {"member"}),
    Row("people/colleague/erase", PROXY, {"name": "colleague"}),
    Row("people/former/namesake", PROXY, {}),
    Row("people/former/restore", PROXY, {}),
    Row("tokens/{token}/revoke", PROXY | {"member"}, {}),
    Row("roles/{role}/remove", TEAM, {}),
    Row("roles/{role}/change", TEAM, {"role": "viewer"}),
    Row("roles/{role}/change", TEAM, {"role": "team_admin"}, ORG),
    Row("teams/nlp/invitations", READERS),
    *(Row(f"invitations/inv-1/{change}", TEAM, {}) for change in ("renew", "withdraw")),
    Row("new/key?team=nlp", OWNER, {}),
    *(Row(f"keys/{{key}}{tab}", INSIDERS) for tab in ("", "/history")),
    Row("keys/{key}/edit", OWNER, {"name": "new", "expires_at": "{tomorrow}"}),
    Row("keys/{key}/allowlist", TEAM, {"cidrs": "192.0.2.0/24"}),
    Row("keys/{key}/models", OWNER, {"models": ["chat"]}),
    Row("keys/{key}/rotate", OWNER, {"grace_period": 0}),
    Row("keys/{key}/schedule", TEAM, SCHEDULE),
    Row("keys/{key}/unschedule", TEAM, {}),
    *(Row(f"keys/key-front/{change}", TEAM, {}) for change in ("front-end", "sign", "unsign")),
    Row("keys/{key}/suspend", OWNER, {}),
    Row("keys/{key}/resume", OWNER),
    Row("keys/{key}/revoke", OWNER, {}),
    Row("keys/jwt-former/restore", TEAM, {}),
    *(
        Row(
            f"new/{what}?kind=project&name=nlp/parser",
            TEAM | {"other_org_admin", "other_team_admin"},
            terms,
            TEAM,
        )
        for what, terms in {"budget": {"period": "day", "max_cost": 1}, "grant": GRANT}.items()
    ),
    *(Row(path, EVERYONE) for path in ("ask", "alerts", "budget-requests")),
    Row(
        "budgets/{budget}/ask",
        {"member", "team_admin"},
        {"amount": 1, "last_day": "{day}", "reason": "A talk"},
    ),
    *(Row("budget-requests/ask-1", READERS, {"decision": how}, ORG) for how in ("approve", "decline")),
    Row("budget-requests/ask-1", READERS, {"decision": "withdraw"}, {"team_viewer"}),
    *(Row(f"budgets/{{budget}}{tab}", READERS) for tab in ("", "/history")),
    Row("budgets/{budget}/edit", ORG, {"period": "day", "max_cost": 1}),
    Row("budgets/{budget}/increase", ORG, {"amount": 1, "last_day": "{day}"}),
    Row("budgets/{budget}/remove", ORG, {}),
]


@pytest.fixture
def world(world):
    stored_batch("batch_open", world.key)
    stored_batch("batch_ended", world.key, status="completed")
    hold_open("req_open", world.key)
    tomorrow = timezone.now() + timedelta(days=1)
    world.nlp.invitations.create(id="inv-1", address="a@lab.example", role="member", expires_at=tomorrow)
    Notice.objects.create(pk=9000, text="New disks.", starts_at=timezone.now(), ends_at=tomorrow)
    terms = {"kind": "team", "name": "nlp", "gpu_hours": Decimal(1), "reason": "Agreed"}
    adjustments.adjust(OPERATOR, adjustments.Amount(id="adj_0", **terms))
    world.nlp.keys.create(id="key-front", secret_hash="front", marked_reach=Reach.TEAM, signing_seed="seed")
    world.member.link_requests.create(id="link-1", source="scim", name="member")
    until = timezone.now() + timedelta(days=1)
    world.budget.requests.create(id="ask-1", asked_by=world.team_viewer, amount=1, expires_at=until)
    world.member.claims_seen.create(id="seen-1", org=world.north, source="sso", at=timezone.now())
    return world


def fill(text, world):
    names = {name: getattr(world, name).id for name in ("key", "token", "role", "budget", "request")}
    tomorrow = f"{timezone.now() + timedelta(days=1):%Y-%m-%dT%H:%M}"
    return text.format(**names, tomorrow=tomorrow, day=tomorrow[:10]) if isinstance(text, str) else text


def routes(patterns, prefix=""):
    for entry in patterns:
        route = prefix + str(entry.pattern)
        yield from routes(entry.url_patterns, route) if isinstance(entry, URLResolver) else [route]


def test_every_url_has_a_row():
    paths = [*PUBLIC, *(f"/console/{path}" for path in [*SIGNED_IN, *(row.path for row in ROWS)])]
    covered = {resolve(re.sub(r"\{\w+\}", "1", path).partition("?")[0]).route for path in paths}
    assert set(routes(urls.urlpatterns)) == covered


@pytest.mark.parametrize("who", sorted(EVERYONE))
def test_each_url_serves_exactly_the_roles_in_its_row(world, who):
    terms = {"every": timedelta(days=9), "grace_period": timedelta(hours=1), "target": SCHEDULE["target"]}
    rotation.schedule_rotation(Actor.for_user(world.team_admin), world.key, **terms)
    people.create_user(OPERATOR, "prof@north.example", name_is_unproven=True)
    visitor, entries = world.visit(who), AuditEntry.objects.count()
    for row in ROWS:
        response = visitor.get(path := fill(row.path, world))
        assert response.status_code in ([200] if who in row.allowed else [403, 404]), row
        assert "default-src 'none'" in response["Content-Security-Policy"]
        assert AuditEntry.objects.count() == entries, row
        if row.fields is not None:
            with transaction.atomic():
                fields = {name: fill(value, world) for name, value in row.fields.items()}
                status, may = visitor.confirm(path, **fields).status_code, who in (row.writers or row.allowed)
                assert status in ([200, 303] if may else [400, 403, 404]), row
                assert (AuditEntry.objects.count() > entries) == may, row
                transaction.set_rollback(True)


def test_a_stranger_is_sent_to_sign_in(world, client):
    for path in [*SIGNED_IN, *(row.path for row in ROWS)]:
        for send in (client.get, client.post):
            assert send(f"/console/{fill(path, world)}")["Location"].startswith("/console/sign-in?next=")


def test_no_form_is_accepted_without_its_csrf_token(world):
    operator, entries = world.visit(), AuditEntry.objects.count()
    for path in [*SIGNED_IN, *(row.path for row in ROWS if row.fields is not None)]:
        assert operator.post(fill(path, world), csrf_token="wrong").status_code == 403
    assert AuditEntry.objects.count() == entries


def test_outsiders_see_nothing_of_another_organisation(world):
    visitors = {who: world.visit(who) for who in [*OUTSIDERS, "org_admin"]}

    def text(who, path):
        response = visitors[who].get(path)
        return response.getvalue().decode().replace(visitors[who].csrf_token, "")

    ours = re.compile(f"north|nlp|colleague|notebook|{world.request.id}")
    for path in set(LISTINGS) - {"models", "playground", "fair-share.csv"}:
        assert ours.search(text("org_admin", path)), path
    for path in [*LISTINGS, "statements", "statements.csv", "adjustments"]:
        assert [who for who in OUTSIDERS if ours.search(text(who, path))] == [], path


@pytest.mark.parametrize("who", ["org_admin", "team_admin", "member", "proxy_viewer"])
def test_every_link_that_is_offered_can_be_opened(world, who):
    visitor, seen, waiting = world.visit(who), set(), ["/console/"]
    while waiting:
        response = visitor.client.get(path := waiting.pop())
        assert response.status_code == 200, path
        for link in re.findall(r'<a [^>]*href="(/console/[^"]*)"', response.getvalue().decode()):
            # One page of each kind is enough, but for the forms that a query directs.
            link = html.unescape(link)
            kind = link if "/new/" in link else resolve(link.partition("?")[0]).route
            if kind not in seen:
                seen.add(kind)
                waiting.append(link)
    assert len(seen) > 25
