import time

import pytest
import time_machine
from django.core.exceptions import ValidationError

from accounts.actor import Actor
from accounts.callers import caller_of
from accounts.models import AuditEntry, Key, User
from accounts.scim.reconcile import reconcile_all
from accounts.services import cascade, keys, offboarding, people, roles, tokens, tree, upkeep
from llmflow.core import config
from tests.llmflow.console.conftest import Visitor
from tests.support.accounts import OPERATOR, api_client, make_key

ROUTE = "/admin/orgs/north/people/ada"


def works(key):
    caller = caller_of(Key.objects.get(pk=key.pk))
    return bool(caller and not caller.why_suspended)


@pytest.fixture
def dean(cast):
    return api_client(tokens.create_token(OPERATOR, cast.org_admin)[1])


def test_offboarding_ends_what_it_previews_and_nothing_brings_it_back_before_readmission(cast, idp, dean):
    idp.scim.group("lab", scim_id := idp.scim.user("ada", externalId="s-1"))
    (browser := idp.browser()).sign_in()
    assert idp.call() == "nlp"
    ada, issued = User.objects.get(name="ada"), int(time.time())
    for team in (cast.vision, cast.chem):
        roles.grant_role(OPERATOR, ada, "member", team)
    here, elsewhere = make_key(owner=ada)[0], make_key("chem", owner=ada)[0]
    synthetic, (teams, _) = ada.keys.get(secret_hash=None), make_key()
    Key.objects.filter(pk__in=[teams.pk, make_key("chem")[0].pk]).update(secret_given_to=ada)

    preview = dean.get(f"{ROUTE}/offboard").json()
    assert [held["team"] for held in preview["roles"]] == ["nlp", "vision"]
    assert {(held["role"], held["team"]) for held in preview["group_roles"]} == {
        ("team_admin", "nlp"),
        ("member", "nlp"),
    }
    assert {key["id"] for key in preview["keys"]} == {here.id, synthetic.id}
    assert [key["id"] for key in preview["known_keys"]] == [teams.id]
    assert "chem" not in str(preview) and works(here)
    assert dean.post(f"{ROUTE}/offboard").json()["keys"] == preview["keys"]
    assert [works(key) for key in (here, synthetic, elsewhere, teams)] == [False, False, True, True]

    def scopes():
        return sorted({held["team"] or held["org"] for held in browser.who["roles"]})

    assert scopes() == ["chem", "south"]
    with time_machine.travel(issued + 60, tick=True):
        browser.sign_in()
        idp.scim.change(f"Users/{scim_id}", {"op": "replace", "path": "active", "value": False})
        idp.scim.change(f"Users/{scim_id}", {"op": "replace", "path": "active", "value": True})
        reconcile_all(config.current())
        browser.sign_in()
        assert scopes() == ["chem", "south"]
        assert dean.get(f"{ROUTE}/offboard").json()["group_roles"] == []
        assert (idp.call(), idp.call(department="chemistry")) == (None, "chem")
        ada.refresh_from_db()
        for bring_back in (
            lambda: roles.grant_role(Actor.for_user(cast.team_admin), ada, "member", cast.nlp),
            lambda: keys.create_key(OPERATOR, team=cast.nlp, owner=ada),
        ):
            with pytest.raises(ValidationError, match="was offboarded from north"):
                bring_back()

        assert dean.post(f"{ROUTE}/readmit").status_code == 204
        assert scopes() == ["chem", "nlp", "south"]
        assert ada.bindings.filter(team=cast.nlp, source="scim").exists()
        assert (idp.call(iat=issued), idp.call(), works(here)) == (None, "nlp", False)


def test_an_offboarding_that_was_cut_short_is_finished_by_the_upkeep(cast, monkeypatch):
    key, _ = make_key(owner=cast.member)
    with monkeypatch.context() as patch:
        patch.setattr(cascade, "empty", lambda actor, account: None)
        offboarding.offboard(OPERATOR, cast.member, cast.north)
    upkeep.review_access()
    assert not works(key) and not cast.member.bindings.exists()
    assert cast.team_admin.bindings.exists()


def test_an_admin_cannot_offboard_someone_whom_they_cannot_see(cast, dean):
    assert dean.post("/admin/orgs/north/people/other_member/offboard").status_code == 404


@pytest.mark.parametrize(
    ("path", "disable", "returns"),
    [
        (
            "people/ada",
            lambda cast: people.disable_user(OPERATOR, User.objects.get(name="ada")),
            "Whoever is s-1",
        ),
        (
            "teams/nlp",
            lambda cast: tree.disable_team(OPERATOR, cast.nlp),
            "lab gives the role team_admin again",
        ),
    ],
)
def test_restoring_names_what_returns_and_revives_no_access_token(cast, idp, path, disable, returns):
    issued = int(time.time())
    assert idp.call(iat=issued) == "nlp"
    disable(cast)
    operator = Visitor()
    assert returns in operator.get(f"{path}/restore").text
    assert operator.post(f"{path}/restore").status_code == 303
    assert AuditEntry.objects.latest("number").action.endswith(".restored")
    assert (idp.call(iat=issued), idp.call(iat=issued + 60)) == (None, "nlp")


def test_a_leavers_name_leads_to_a_restore_or_to_a_new_person(cast):
    people.disable_user(OPERATOR, cast.member)
    refusal = (operator := Visitor()).post("new/person", name="Member").text
    assert all(f"/console/people/member/{page}" in refusal for page in ("restore", "namesake"))
    assert operator.post("people/member/namesake").status_code == 303
    assert User.objects.get(name="member") != cast.member
    assert User.objects.get(pk=cast.member.pk).disabled


def test_the_audit_log_says_what_happened_where_and_by_whom(cast):
    roles.grant_role(OPERATOR, impostor := people.create_user(OPERATOR, "operator"), "org_admin", cast.north)
    roles.grant_role(Actor.for_user(impostor), cast.team_viewer, "viewer", cast.north)
    people.disable_user(OPERATOR, cast.member)

    def rows(who, search):
        return " ".join(Visitor(who).get("audit", q=search).text.split())

    granted = rows(cast.org_admin, "team_viewer")
    assert "team_viewer in north" in granted and "A person, through the API" in granted
    for admin in (cast.org_admin, cast.team_admin):
        disabled = rows(admin, "user.disabled")
        assert "Person disabled" in disabled and "member in team nlp of north" in disabled
        assert "No account, by a command" in disabled
    assert "Person disabled" not in rows(cast.other_org_admin, "user.disabled")
