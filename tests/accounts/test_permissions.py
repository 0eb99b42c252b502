"""Every admin route, called by every role on things that belong to north's team nlp."""

import json
import re
from datetime import timedelta
from typing import NamedTuple

import pytest
from django.db import transaction
from django.urls import resolve
from django.utils import timezone
from drf_spectacular.generators import EndpointEnumerator

from accounts import audit
from accounts.models import AdminToken, AuditEntry, Key, RoleBinding, User
from accounts.services import people, restrictions, roles, tokens, tree
from proxy.models import Notice
from tests.support.accounts import OPERATOR, PEOPLE, api_client, make_key
from tests.support.batches import stored_batch
from tests.support.configuration import MASTER_KEY, model, pool
from tests.support.open_requests import hold_open

EVERYONE = {"master", *PEOPLE}
OUTSIDERS = {name for name in PEOPLE if name.startswith("other")}
INSIDERS = EVERYONE - OUTSIDERS
PROXY = {"master", "proxy_admin"}
ORG = PROXY | {"org_admin"}
TEAM = ORG | {"team_admin"}
OWNER = TEAM | {"member"}

TOMORROW = (timezone.now() + timedelta(days=1)).isoformat()
BUDGET = {"period": "month", "max_cost": 5}
MORE = {"amount": 1, "reason": "A deadline"}
SCHEDULE = {"every": "2h", "grace_period": "1h", "target": "vault:secret/keys/nlp/app#key"}
REPRICING = {"from": "2026-10-01", "to": "2026-10-02", "reason": "A typo"}
MONTH = "from=2026-10-01&to=2026-11-01"
ROTATION = """
vault {
  address    = "https://vault.example"
  token_file = "engine.key"
}
key_rotation { vault_prefix = "secret/keys" }
"""
SSO = """
sso {
  issuer       = "https://login.example"
  client_id    = "llmflow"
  redirect_url = "https://llm.example/admin/callback"
}
"""


class Row(NamedTuple):
    """`{key}` is the member's key, `{team_key}` the team's own, and `{token}` the member's token."""

    call: str
    allowed: set
    body: dict | None = None
    # For a row about something that does not exist, the status that those who are allowed get.
    status: int | None = None


ROWS = [
    Row("GET whoami", EVERYONE),
    Row("GET openapi.json", EVERYONE),
    Row("GET audit", EVERYONE),
    Row("GET users", EVERYONE),
    Row("POST users", ORG | {"other_org_admin"}, {"name": "new"}),
    Row("DELETE users/colleague", PROXY),
    Row("GET users/member/tokens", PROXY | {"proxy_viewer", "member"}),
    Row("POST users/member/tokens", PROXY | {"member"}),
    Row("DELETE users/member/tokens/{token}", PROXY | {"member"}),
    Row("GET users/member/identities", PROXY | {"proxy_viewer", "member"}),
    Row("PUT users/member/identities", PROXY, {"issuer": "https://login.example", "subject": "s-1"}),
    Row("DELETE users/member/identities", PROXY),
    Row("GET link-requests", PROXY | {"proxy_viewer"}),
    Row("GET sign-ins", PROXY | {"proxy_viewer", "org_admin", "other_org_admin"}),
    Row("POST link-requests/link-1/confirm", PROXY),
    Row("POST link-requests/link-1/reject", PROXY),
    Row("GET users/colleague/known-keys", INSIDERS - {"member"}),
    Row("GET users/colleague/roles", INSIDERS - {"member"}),
    Row("PUT users/colleague/roles", PROXY, {"role": "proxy_admin"}),
    Row("PUT users/colleague/roles", PROXY, {"role": "proxy_viewer"}),
    Row("PUT users/colleague/roles", ORG, {"role": "org_admin", "org": "north"}),
    Row("PUT users/colleague/roles", ORG, {"role": "viewer", "org": "north"}),
    Row("PUT users/colleague/roles", ORG, {"role": "team_admin", "team": "nlp"}),
    Row("PUT users/colleague/roles", TEAM, {"role": "viewer", "team": "nlp"}),
    Row("PUT users/colleague/roles", ORG, {"role": "member", "team": "vision"}),
    Row("DELETE users/colleague/roles?role=member&team=nlp", TEAM),
    Row("DELETE users/org_admin/roles?role=org_admin&org=north", ORG),
    Row("GET users/member/data", PROXY | {"member"}),
    Row("GET users/colleague/erase", PROXY),
    Row("POST users/colleague/erase", PROXY),
    Row("GET orgs/north/people/colleague/offboard", ORG),
    Row("POST orgs/north/people/colleague/offboard", ORG),
    Row("POST orgs/north/people/colleague/readmit", ORG, status=409),
    Row("GET teams/nlp/invitations", INSIDERS - {"member"}),
    Row("POST teams/nlp/invitations", TEAM, {"people": "new@north.example"}),
    Row("POST teams/nlp/invitations", ORG, {"people": "new@north.example", "role": "team_admin"}),
    Row("POST invitations/inv-1/renew", TEAM),
    Row("DELETE invitations/inv-1", TEAM),
    Row("GET orgs", EVERYONE),
    Row("POST orgs", PROXY, {"name": "new"}),
    Row("DELETE orgs/north", PROXY),
    Row("GET teams", EVERYONE),
    Row("POST teams", ORG, {"name": "new", "org": "north"}),
    Row("DELETE teams/nlp", ORG),
    Row("GET teams/nlp/projects", INSIDERS),
    Row("POST teams/nlp/projects", TEAM, {"name": "new"}),
    Row("DELETE teams/nlp/projects/parser", TEAM),
    Row("GET teams/nlp/models", INSIDERS),
    Row("PUT teams/nlp/models", TEAM, {"models": []}),
    Row("GET teams/nlp/member-limits", INSIDERS),
    Row("PUT teams/nlp/member-limits", TEAM, {"rpm": 5}),
    Row("GET teams/nlp/member-limits/exceptions", INSIDERS),
    Row("DELETE teams/nlp/member-limits/exceptions", TEAM),
    Row("GET allowlists", EVERYONE),
    Row("PUT allowlists", ORG, {"kind": "org", "name": "north", "cidrs": ["192.0.2.0/25"]}),
    Row("PUT allowlists", TEAM, {"kind": "team", "name": "nlp", "cidrs": ["192.0.2.0/25"]}),
    Row("PUT allowlists", TEAM, {"kind": "key", "name": "{key}", "cidrs": ["192.0.2.0/25"]}),
    Row("GET keys", EVERYONE),
    Row("POST keys", OWNER, {"team": "nlp", "project": "parser"}),
    Row("POST keys", TEAM, {"team": "nlp", "owner": "colleague"}),
    Row("GET keys/{key}", INSIDERS),
    Row("GET keys/{team_key}", INSIDERS - {"member"}),
    Row("PATCH keys/{key}", OWNER, {"name": "new"}),
    Row("PATCH keys/{key}", TEAM, {"tags": ["new"]}),
    Row("PATCH keys/{team_key}", TEAM, {"name": "new"}),
    Row("DELETE keys/{key}", OWNER),
    Row("DELETE keys/{team_key}", TEAM),
    Row("POST keys/{key}/rotate", OWNER),
    Row("POST keys/{team_key}/rotate", TEAM),
    Row("PATCH keys/{team_key}", TEAM, {"acts_for_users": True}),
    Row("PATCH keys/{team_key}", ORG, {"acts_for_users": True, "acts_within": "org"}),
    Row("POST keys/{team_key}/signing-secret", TEAM, status=409),
    Row("DELETE keys/{team_key}/signing-secret", TEAM),
    Row("POST keys/{key}/suspend", OWNER),
    Row("POST keys/{team_key}/suspend", TEAM, {"note": "leaked"}),
    Row("POST keys/{key}/resume", OWNER),
    Row("POST keys/{team_key}/resume", TEAM),
    Row("PUT keys/{key}/rotation", TEAM, SCHEDULE),
    Row("POST keys/jwt-member/restore", TEAM),
    Row("POST keys/{key}/restore", TEAM, status=409),
    Row("GET budgets", EVERYONE),
    Row("PUT budgets", PROXY, {"kind": "org", "name": "north", **BUDGET}),
    Row("PUT budgets", ORG, {"kind": "team", "name": "nlp", **BUDGET}),
    Row("PUT budgets", TEAM, {"kind": "project", "name": "nlp/parser", **BUDGET}),
    Row("PUT budgets", TEAM, {"kind": "key", "name": "{key}", **BUDGET}),
    Row("DELETE budgets?kind=team&name=nlp", ORG),
    Row("GET budget-requests", EVERYONE),
    Row("POST budget-requests", {"team_admin", "member"}, {"kind": "team", "name": "nlp", **MORE}),
    Row("GET budget-requests/ask-1", INSIDERS - {"member"}),
    Row("POST budget-requests/ask-1/approve", ORG),
    Row("POST budget-requests/ask-1/decline", ORG),
    Row("POST budget-requests/ask-1/withdraw", {"team_viewer"}),
    Row("POST budgets/increase", ORG, {"kind": "team", "name": "nlp", "amount": 1, "expires_at": TOMORROW}),
    Row("GET adjustments", EVERYONE),
    Row("POST adjustments", PROXY, {"kind": "team", "name": "nlp", "gpu_hours": 1, "reason": "Agreed"}),
    Row("POST adjustments/reprice", PROXY, {"kind": "team", "name": "nlp", **REPRICING}, status=200),
    Row("GET statements?month=2026-10", EVERYONE),
    Row(f"GET spend?{MONTH}", EVERYONE),
    Row(f"GET usage.csv?{MONTH}", EVERYONE),
    Row("GET requests", EVERYONE),
    Row("GET requests/req_absent", EVERYONE, status=404),
    Row("GET fairshare", EVERYONE),
    Row("GET batches", EVERYONE),
    Row("GET batches/batch_member", INSIDERS),
    Row("GET batches/batch_team", INSIDERS - {"member"}),
    Row("POST batches/batch_member/cancel", OWNER),
    Row("POST batches/batch_team/cancel", TEAM),
    Row("GET notices", PROXY | {"proxy_viewer"}),
    Row("POST notices", PROXY, {"text": "New drivers.", "ends_at": TOMORROW}),
    Row("DELETE notices/9000", PROXY),
    Row("GET servers", EVERYONE),
    Row("POST servers/chat/gpu1/drain", PROXY),
    Row("POST servers/chat/gpu1/undrain", PROXY),
    Row("GET running", EVERYONE),
    Row("DELETE running/req_member", OWNER),
    Row("DELETE running/req_team", TEAM),
]


class World:
    def __init__(self, cast):
        issued = {name: tokens.create_token(OPERATOR, getattr(cast, name)) for name in PEOPLE}
        self.secrets = {"master": MASTER_KEY, "stranger": "llma-wrong"}
        self.secrets |= {name: secret for name, (_, secret) in issued.items()}
        roles.grant_role(OPERATOR, people.create_user(OPERATOR, "colleague"), "member", cast.nlp)
        tree.create_project(OPERATOR, cast.nlp, "parser")
        key, team_key = make_key(owner=cast.member)[0], make_key()[0]
        Key.objects.create(id="jwt-member", team=cast.nlp, owner=cast.member, revoked_at=timezone.now())
        cast.nlp.invitations.create(id="inv-1", address="a@north.example", role="member", expires_at=TOMORROW)
        cast.member.link_requests.create(id="link-1", source="scim", name="member")
        for holder in (cast.north, cast.nlp, key):
            restrictions.set_allowlist(OPERATOR, holder, ["192.0.2.0/24"])
        stored_batch("batch_member", key)
        stored_batch("batch_team", team_key)
        hold_open("req_member", key)
        hold_open("req_team", team_key)
        self.ids = {"key": key.id, "team_key": team_key.id, "token": issued["member"][0].id}
        Notice.objects.create(pk=9000, text="New disks.", starts_at=timezone.now(), ends_at=TOMORROW)
        self.call("org_admin", Row("PUT budgets", ORG, {"kind": "team", "name": "nlp", **BUDGET}))
        budget = cast.nlp.budgets.get(kind="team")
        budget.requests.create(id="ask-1", asked_by=cast.team_viewer, amount=1, expires_at=TOMORROW)

    def call(self, who, row):
        method, path = self._fill(row.call).split()
        body = self._fill(json.dumps(row.body)) if row.body else ""
        return api_client(self.secrets[who]).generic(method, f"/admin/{path}", body, "application/json")

    def _fill(self, text):
        return re.sub(r"\{(\w+)\}", lambda match: self.ids[match[1]], text)


@pytest.fixture
def world(cast, configure, request):
    configure(ROTATION, SSO, pool(), model("http://gpu.example"))
    request.getfixturevalue("idle_gateway")
    return World(cast)


def test_every_route_has_a_row():
    def route_of(row):
        method, path = re.sub("[{}]", "", row.call).partition("?")[0].split()
        return method, resolve(f"/admin/{path}").func.cls

    endpoints = EndpointEnumerator().get_api_endpoints()
    covered = set(map(route_of, ROWS))
    assert len(endpoints) > 30
    assert [(method, path) for path, _, method, view in endpoints if (method, view.cls) not in covered] == []


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.call)
def test_a_route_serves_exactly_the_roles_in_its_row(world, row):
    entries = AuditEntry.objects.count()
    assert world.call("stranger", row).status_code == 401
    for who in sorted(EVERYONE):
        with transaction.atomic():
            status = world.call(who, row).status_code
            if who in row.allowed:
                assert status in ([row.status] if row.status else [200, 201, 204]), who
            else:
                assert status in ([403, 404] if row.call.startswith("GET") else [403]), who
                assert AuditEntry.objects.count() == entries
            transaction.set_rollback(True)


LOSSES = {
    "disabled": lambda: User.objects.filter(name="proxy_admin").update(disabled_at=timezone.now()),
    "demoted": lambda: RoleBinding.objects.filter(user__name="proxy_admin").delete(),
    "token revoked": lambda: AdminToken.objects.update(revoked_at=timezone.now()),
}


@pytest.mark.parametrize("lose_access", LOSSES.values(), ids=LOSSES)
def test_no_route_writes_for_an_admin_who_lost_access_while_waiting_for_the_lock(
    world, lose_access, monkeypatch
):
    lock_head = audit.lock_head
    monkeypatch.setattr(audit, "lock_head", lambda: (lose_access(), lock_head())[1])
    for row in (row for row in ROWS if not row.call.startswith("GET")):
        with transaction.atomic():
            assert world.call("proxy_admin", row).status_code == 403, row.call
            transaction.set_rollback(True)


@pytest.mark.parametrize(
    "listing", ["users", "orgs", "teams", "keys", "allowlists", "audit", "budgets", "running", "batches"]
)
def test_listings_show_outsiders_nothing_of_another_organisation(world, listing):
    ours = re.compile(rf"north|nlp|colleague|{world.ids['key']}")
    row = Row(f"GET {listing}", EVERYONE)
    assert ours.search(world.call("org_viewer", row).text)
    for who in OUTSIDERS:
        assert not ours.search(world.call(who, row).text), who
    assert not re.search("llm[af]-|secret_hash", world.call("master", row).text)
