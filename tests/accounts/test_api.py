import base64

import pytest
from django.core.exceptions import PermissionDenied
from django.db import OperationalError
from django.db.backends.utils import CursorWrapper

from accounts.api.base import AdminView
from accounts.callers import caller_of
from accounts.models import AuditEntry, Key
from accounts.services import people, restrictions, roles, rotation, tokens
from budgets.ledger.store import store
from tests.support.access import caller_for
from tests.support.accounts import OPERATOR, PEOPLE, api_client, make_key
from tests.support.configuration import MASTER_KEY
from tests.support.usage import record


def client_of(user):
    return api_client(tokens.create_token(OPERATOR, user)[1])


def works(secret):
    return caller_for(secret) is not None


@pytest.mark.parametrize(
    ("method", "path", "body", "field"),
    [
        ("post", "keys", {"team": "nlp", "rmp": 5}, "rmp"),
        ("post", "keys", {"team": "nlp", "rpm": -1}, "rpm"),
        ("post", "keys", {"team": "nlp", "rpm": "5"}, "rpm"),
        ("post", "keys", {"team": "nlp", "tags": ["a|b"]}, "tags"),
        ("post", "keys", {"team": "nlp", "expires_at": "2001-01-01T00:00:00Z"}, "expires_at"),
        ("post", "keys", {"team": "nlp", "expires_at": "01/02/2099"}, "expires_at"),
        ("post", "keys", {"team": "nlp", "expires_at": "2099-01-02T00:00:00"}, "expires_at"),
        ("post", "keys", {"team": "absent"}, "team"),
        ("post", "users", {"name": "a/b"}, "name"),
        ("post", "orgs", {"name": "a/b"}, "name"),
        ("put", "users/member/roles", {"role": "org_admin", "team": "nlp"}, "role"),
        ("put", "users/member/roles", {"role": "member", "org": "south", "team": "nlp"}, "team"),
        ("put", "teams/nlp/models", {"models": ["absent"]}, "models"),
        ("put", "allowlists", {"kind": "team", "name": "nlp", "cidrs": ["192.0.2.0/33"]}, "cidrs"),
        ("get", "keys?cursor=cD14", None, "cursor"),
        ("get", "allowlists?cursor=cD14", None, "cursor"),
        ("get", "budgets?team=nlp", None, "team"),
        ("get", "users?org=north", None, "org"),
        ("get", "usage.csv?from=2026-10-01&to=2026-11-01&group_by=key", None, "group_by"),
        ("get", "keys?taem=nlp", None, "taem"),
        ("get", "spend?from=2026-10-01&to=2026-11-01&team=nlp", None, "team"),
        ("get", "spend?from=2026-10-01T00:00:00-23:00&to=2026-11-01", None, "from"),
    ],
)
def test_bad_input_names_the_field_and_changes_nothing(master, method, path, body, field):
    entries = AuditEntry.objects.count()
    reply = getattr(master, method)(f"/admin/{path}", body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
    assert AuditEntry.objects.count() == entries


@pytest.mark.parametrize("written", ["2099-01-02", "2099-01-02T05:30:00+05:30"])
def test_an_expiry_is_a_date_or_a_time_with_its_offset(master, written):
    reply = master.post("/admin/keys", {"team": "nlp", "expires_at": written})
    assert reply.json()["expires_at"] == "2099-01-02T00:00:00Z"


def test_budgets_are_listed_by_kind(master):
    for kind, name in (("team", "nlp"), ("org", "north")):
        master.put("/admin/budgets", {"kind": kind, "name": name, "period": "day", "max_cost": 1})
    assert [row["name"] for row in master.get("/admin/budgets?kind=org").json()["data"]] == ["north"]


def test_a_body_over_64_kib_is_refused(master):
    assert master.post("/admin/users", {"name": "x" * 65536}).status_code == 413


def test_recreating_names_brings_back_no_keys_or_roles(cast, master):
    member, secret = client_of(cast.member), make_key()[1]
    assert master.delete("/admin/orgs/north").status_code == 204
    assert master.post("/admin/orgs", {"name": "north"}).status_code == 201
    assert master.post("/admin/teams", {"name": "nlp", "org": "south"}).status_code == 409
    assert master.post("/admin/teams", {"name": "nlp", "org": "north"}).status_code == 201
    assert (works(secret), works(make_key()[1])) == (False, True)
    assert member.get("/admin/whoami").json()["roles"] == []
    assert not cast.org_admin.bindings.exists()


def test_disabling_a_person_ends_their_tokens_and_own_keys_but_not_their_teams(cast, master):
    admin = client_of(cast.team_admin)
    teams = admin.post("/admin/keys", {"team": "nlp"}).json()["key"]
    own = admin.post("/admin/keys", {"team": "nlp", "owner": "team_admin"}).json()["key"]
    master.delete("/admin/users/team_admin")
    assert client_of(cast.org_admin).post("/admin/users", {"name": "Team_Admin"}).status_code == 409
    assert master.post("/admin/users", {"name": "team_admin"}).status_code == 201
    assert (works(teams), works(own), admin.get("/admin/whoami").status_code) == (True, False, 401)
    assert not cast.team_admin.bindings.exists()


def test_a_provider_can_undo_its_own_deactivation_but_not_an_admins(cast):
    member, secret = client_of(cast.member), make_key(owner=cast.member)[1]
    people.deactivate_user(OPERATOR, cast.member)
    assert (works(secret), member.get("/admin/whoami").status_code) == (False, 401)
    people.reactivate_user(OPERATOR, cast.member)
    people.rename_user(OPERATOR, cast.member, "renamed")
    assert works(secret)
    for step in (people.disable_user, people.deactivate_user, people.reactivate_user):
        step(OPERATOR, cast.member)
    assert cast.member.disabled


def test_provisioned_roles_and_those_granted_by_hand_are_removed_apart(cast, master):
    roles.grant_role(OPERATOR, cast.member, "member", cast.nlp, source="scim")
    path = "/admin/users/member/roles?role=member&team=nlp"
    assert [master.delete(path).status_code for _ in range(2)] == [204, 409]
    assert cast.member.bindings.get().source == "scim"


def test_a_member_stays_within_the_limits_that_the_teams_admins_allow(cast, master):
    member = client_of(cast.member)
    path = f"/admin/keys/{member.post('/admin/keys', {'team': 'nlp'}).json()['id']}"
    master.put("/admin/teams/nlp/member-limits", {"rpm": 10, "max_keys": 2})
    assert member.get(path).json()["rpm"] == 10
    assert [member.patch(path, {"rpm": n}).status_code for n in (11, 0, None, 5)] == [400, 400, 200, 200]
    master.patch(path, {"rpm": 50})
    assert [member.patch(path, {"rpm": n}).status_code for n in (20, 51, 50)] == [200, 400, 200]
    assert member.post("/admin/keys", {"team": "nlp", "rpm": 11}).status_code == 400
    assert member.post("/admin/keys", {"team": "nlp"}).json()["rpm"] == 10
    assert member.post("/admin/keys", {"team": "nlp"}).status_code == 400


def test_a_synthetic_key_calls_but_cannot_be_rotated(cast):
    key = Key.objects.create(id="jwt-0123", team=cast.nlp, owner=cast.member)
    assert caller_of(key).user_id == cast.member.pk
    with pytest.raises(PermissionDenied, match="access tokens"):
        rotation.rotate_key(OPERATOR, key)


@pytest.mark.parametrize(("path", "place"), [("users", b"a%00b"), ("keys", b"0001-01-01T00:00:00%2B23:00")])
def test_a_cursor_that_the_database_cannot_hold_is_no_server_error(master, path, place):
    assert master.get(f"/admin/{path}", {"cursor": base64.b64encode(b"p=" + place)}).status_code in (200, 400)


def test_options_names_the_methods_that_a_route_has(master):
    reply = master.options("/admin/keys")
    assert (reply.status_code, reply["allow"]) == (405, "GET, POST, HEAD, OPTIONS")


async def test_a_chunked_body_is_read_so_a_rotation_keeps_its_grace_period(start_gateway):
    gateway = await start_gateway()
    path = f"/admin/keys/{(await gateway.admin('GET', 'keys')).json()['data'][0]['id']}/rotate"
    chunked = {"content-length": "", "transfer-encoding": "chunked", "authorization": f"Bearer {MASTER_KEY}"}
    assert (await gateway.post(path, {"grace_period": "1h"}, headers=chunked)).status == 200
    assert (await gateway.get("/v1/models")).status == 200


@pytest.mark.parametrize("limit", [1, 2, 4, 5])
def test_allowlists_come_in_pages_across_their_kinds(cast, master, limit):
    holders = [cast.north, cast.south, cast.chem, cast.nlp, make_key()[0]]
    for holder in holders:
        restrictions.set_allowlist(OPERATOR, holder, ["192.0.2.0/24"])
    names, link = [], f"/admin/allowlists?limit={limit}"
    while link:
        page = master.get(link).json()
        assert 0 < len(page["data"]) <= limit
        names, link = names + [row["name"] for row in page["data"]], page["next"]
    assert names == list(map(str, holders))


def test_a_request_is_shown_only_to_those_who_may_see_its_keys_spend(cast):
    own, teams = record(user_id=cast.member.pk), record()
    store([own, teams])
    clients = {name: client_of(getattr(cast, name)) for name in PEOPLE}

    def readers(request):
        return {
            name
            for name, client in clients.items()
            if client.get(f"/admin/requests/{request.id}").status_code != 404
        }

    insiders = {name for name in PEOPLE if not name.startswith("other")}
    assert (readers(own), readers(teams)) == (insiders, insiders - {"member"})


def test_a_teams_admin_can_cap_a_person_who_left_but_no_stranger(cast):
    admin = client_of(cast.team_admin)
    make_key(owner=cast.member)
    roles.remove_role(OPERATOR, cast.member, "member", cast.nlp)
    terms = {"kind": "user", "period": "month", "max_cost": 1}
    names = ["nlp/member", "nlp/team_viewer", "nlp/other_member"]
    assert [admin.put("/admin/budgets", terms | {"name": name}).status_code for name in names] == [
        200,
        200,
        400,
    ]


def test_a_database_that_is_down_gives_503_from_any_view(master, monkeypatch):
    def down(*arguments):
        raise OperationalError("the database is down")

    # The second is past the reach of DRF's handler, as a page of the console is.
    for place in ((CursorWrapper, "execute"), (AdminView, "dispatch")):
        with monkeypatch.context() as patch:
            patch.setattr(*place, down)
            reply = master.get("/admin/keys")
        assert (reply.status_code, reply["retry-after"]) == (503, "5")


@pytest.mark.parametrize("amount", ["NaN", "-Infinity", "1e400"])
def test_an_amount_that_is_not_finite_is_refused_by_name(master, amount):
    body = f'{{"kind": "team", "name": "nlp", "period": "day", "max_cost": {amount}}}'
    reply = master.put("/admin/budgets", body, content_type="application/json")
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "max_cost")
