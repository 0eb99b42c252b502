import pytest
from django.core.exceptions import PermissionDenied

from accounts import credentials
from accounts.callers import caller_of, find_caller
from accounts.models import AuditEntry, Key
from accounts.services import people, roles, rotation, tokens
from tests.support.accounts import OPERATOR, api_client, make_key


def client_of(user):
    return api_client(tokens.create_token(OPERATOR, user)[1])


def works(secret):
    return find_caller(credentials.digest(secret)) is not None


@pytest.mark.parametrize(
    ("method", "path", "body", "field"),
    [
        ("post", "keys", {"team": "nlp", "rmp": 5}, "rmp"),
        ("post", "keys", {"team": "nlp", "rpm": -1}, "rpm"),
        ("post", "keys", {"team": "nlp", "rpm": "5"}, "rpm"),
        ("post", "keys", {"team": "nlp", "tags": ["a|b"]}, "tags"),
        ("post", "keys", {"team": "nlp", "expires_at": "2001-01-01T00:00:00Z"}, "expires_at"),
        ("post", "keys", {"team": "nlp", "expires_at": "01/02/2099"}, "expires_at"),
        ("post", "keys", {"team": "absent"}, "team"),
        ("post", "users", {"name": "a b"}, "name"),
        ("post", "orgs", {"name": "a/b"}, "name"),
        ("put", "users/member/roles", {"role": "org_admin", "team": "nlp"}, "role"),
        ("put", "users/member/roles", {"role": "member", "org": "south", "team": "nlp"}, "team"),
        ("put", "teams/nlp/models", {"models": ["absent"]}, "models"),
        ("put", "allowlists", {"kind": "team", "name": "nlp", "cidrs": ["192.0.2.0/33"]}, "cidrs"),
        ("get", "keys?cursor=cD14", None, "cursor"),
    ],
)
def test_bad_input_names_the_field_and_changes_nothing(master, method, path, body, field):
    entries = AuditEntry.objects.count()
    reply = getattr(master, method)(f"/admin/{path}", body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
    assert AuditEntry.objects.count() == entries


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
    assert [member.patch(path, {"rpm": n}).status_code for n in (11, 0, None, 5)] == [400, 400, 400, 200]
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
