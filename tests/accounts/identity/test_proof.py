"""What it takes for a sign-in, an access token or a SCIM push to become a person who exists already."""

import re
from datetime import timedelta
from importlib import import_module

import pytest
import time_machine
from django.apps import apps
from django.utils import timezone

from accounts.identity import linking, session_store
from accounts.identity.models import Identity
from accounts.identity.refusals import SignInRefused
from accounts.identity.subjects import ProviderSubject
from accounts.models import AuditEntry, RoleBinding, User
from accounts.scim.models import Resource
from accounts.services import people, roles, tokens
from tests.accounts.identity.test_reused_names import browser, call, idp  # noqa: F401
from tests.accounts.identity.test_sso import ROLES, Browser, block, reason
from tests.accounts.scim.people import person, roles_of
from tests.accounts.scim.provider import USER, op, refusal
from tests.support.accounts import OPERATOR, api_client
from tests.support.invitations import bring_in, outcomes_of

# ruff: noqa: F811 - the imported fixtures are used as parameters.

NO_PROOF = "a name alone does not open it"


def admin_by_hand(name="root"):
    roles.grant_role(OPERATOR, user := people.create_user(OPERATOR, name), "proxy_admin")
    return user


def verified(address):
    return {"email": address, "email_verified": True}


def waiting(master):
    return master.get("/admin/link-requests").json()["data"]


def decide(client, code, decision):
    return client.post(f"/admin/link-requests/{code}/{decision}").status_code


def push(idp, name, **attributes):
    return idp.send("POST", "Users", {"schemas": [USER], "userName": name, **attributes})


@pytest.mark.parametrize(
    "claims",
    [
        {"preferred_username": "ROOT"},
        {"preferred_username": None, "sub": "root"},
        {"preferred_username": None, "email": "root", "email_verified": True, "sub": "root"},
        {"preferred_username": "Kay@North.example"},
        {"preferred_username": "kay@north.example", "email": "kay@north.example"},
        {"preferred_username": "kay@north.example", **verified("\N{KELVIN SIGN}ay@north.example")},
    ],
)
def test_a_name_alone_opens_no_account_made_by_hand(browser, call, claims):
    admin_by_hand(), admin_by_hand("kay@north.example")
    with pytest.raises(SignInRefused, match=NO_PROOF):
        call(**claims)
    assert NO_PROOF in reason(browser.sign_in(**claims))
    assert not Identity.objects.exists()


@pytest.mark.parametrize("name", ["KAY@north.example", "kay", None])
def test_a_verified_address_opens_the_account_that_it_names(browser, name):
    admin_by_hand("Kay@north.example")
    browser.sign_in(preferred_username=name, groups=None, **verified("kay@North.example"))
    assert (browser.who["user"], browser.roles) == ("Kay@north.example", ["proxy_admin"])


def test_the_id_tokens_word_does_not_verify_an_address_from_userinfo(browser, provider):
    admin_by_hand("kay@north.example")
    provider.userinfo = {"email": "kay@north.example"}
    assert NO_PROOF in reason(browser.sign_in(preferred_username="kay@north.example", email_verified=True))


def test_a_sign_in_link_is_proof_for_its_own_person_in_its_own_browser(browser, provider):
    root, _ = admin_by_hand(), admin_by_hand("other")
    browser.post(f"/console/link/{session_store.create_login_link(OPERATOR, root)}")
    assert NO_PROOF in reason(Browser(provider).sign_in(preferred_username="root"))
    assert NO_PROOF in reason(browser.sign_in(preferred_username="other"))
    browser.sign_in(preferred_username="root")
    assert (browser.who["user"], browser.who["method"]) == ("root", "sso")


def test_a_gateway_admin_confirms_the_one_subject_whose_code_they_are_given(browser, call, cast, master):
    admin_by_hand()
    with pytest.raises(SignInRefused):
        call(preferred_username="root", sub="stranger")
    for _ in range(2):
        page = reason(browser.sign_in(preferred_username="Root", **verified("kay@north.example")))
    code = re.search(r"link-\w+", page)[0]
    assert [(row["id"] == code, row["subject"], row["addresses"]) for row in waiting(master)] == [
        (False, "stranger", []),
        (True, "s-1", ["kay@north.example"]),
    ]
    for who in (cast.org_admin, cast.team_admin, cast.proxy_viewer):
        assert decide(api_client(tokens.create_token(OPERATOR, who)[1]), code, "confirm") == 403

    assert [decide(master, code, "confirm") for _ in range(2)] == [204, 404]
    browser.sign_in(preferred_username="Root")
    assert (browser.who["user"], waiting(master)) == ("root", [])
    assert AuditEntry.objects.get(action="user.link_confirmed").after["subject"] == "s-1"
    with pytest.raises(SignInRefused, match="another account"):
        call(preferred_username="root", sub="stranger")


def test_link_requests_are_few_and_lapse_and_a_rejected_one_links_nobody(call, master):
    admin_by_hand()
    for number in range(12):
        with pytest.raises(SignInRefused):
            call(preferred_username="root", sub=f"s-{number}")
    assert [row["subject"] for row in waiting(master)] == [f"s-{number}" for number in range(2, 12)]
    assert decide(master, waiting(master)[0]["id"], "reject") == 204
    assert (len(waiting(master)), person("root").identities.count()) == (9, 0)
    with time_machine.travel(timezone.now() + timedelta(days=14)):
        assert waiting(master) == []


def test_an_operator_may_say_that_the_provider_assigns_the_names(browser, configure, provider):
    admin_by_hand()
    configure(block(provider, f"assigns_names = true\n{ROLES}"))
    assert NO_PROOF in reason(browser.sign_in(preferred_username=None, sub="root"))
    browser.sign_in(preferred_username="ROOT")
    assert browser.who["user"] == "root"


@pytest.mark.parametrize("change", ["unlink", "rename", "restore", "other provider"])
def test_an_account_that_a_sign_in_made_does_not_go_to_the_next_with_its_name(browser, master, change):
    browser.sign_in(preferred_username="first" if change == "rename" else "ada")
    user = person(browser.who["user"])
    if change == "rename":
        people.rename_user(OPERATOR, user, "ada")
    if change == "restore":
        master.delete("/admin/users/ada"), master.post("/admin/users", {"name": "ada"})
    if change == "other provider":
        user.identities.update(issuer="https://other.example")
    else:
        master.delete("/admin/users/ada/identities")
    assert NO_PROOF in reason(browser.sign_in(sub="s-2"))


def test_across_providers_the_verified_address_counts_and_not_a_name_that_looks_like_one(browser, call):
    call(preferred_username="prof@north.example")
    call(preferred_username="prof@north.example", **verified("student@north.example"))
    Identity.objects.update(issuer="https://other.example")
    name = {"preferred_username": "prof@north.example"}
    assert NO_PROOF in reason(browser.sign_in(sub="s-2", **name, **verified("prof@north.example")))
    browser.sign_in(sub="s-3", **name, **verified("student@north.example"))
    assert person("prof@north.example").identities.count() == 2


def test_a_push_does_not_turn_an_account_made_by_hand_into_one_that_a_name_opens(idp, browser):
    admin_by_hand()
    root = idp.user("ROOT", externalId="s-1", emails=[{"value": "eve@north.example"}])
    assert NO_PROOF in reason(browser.sign_in(preferred_username="root", **verified("eve@north.example")))
    idp.change(f"Users/{root}", op("replace", "userName", "eve@north.example"))
    assert NO_PROOF in reason(browser.sign_in(preferred_username=None, **verified("eve@north.example")))


def test_a_name_opens_an_account_that_scim_created_unless_the_address_is_anothers(idp, browser):
    idp.user("prof", emails=[{"value": "prof@north.example"}])
    assert NO_PROOF in reason(browser.sign_in(preferred_username="prof", **verified("eve@north.example")))
    browser.sign_in(preferred_username="Prof", sub="s-2")
    assert browser.who["user"] == "prof"


@pytest.mark.parametrize("claims", [{"sub": "00u1"}, verified("Ada@north.example")])
def test_someone_provisioned_under_another_name_does_not_escape_deactivation(idp, call, claims):
    ada = idp.user("lovelace", externalId="00u1", emails=[{"value": "ada@north.example"}])
    assert call(**claims).user_id == person("lovelace").pk
    idp.change(f"Users/{ada}", op("replace", "active", False))
    with pytest.raises(SignInRefused):
        call(**claims)


@pytest.mark.parametrize("is_linked", [False, True])
def test_someone_whom_scim_knows_by_their_subject_is_not_the_person_whose_name_they_chose(
    idp, call, is_linked
):
    idp.user("student", externalId="00u1"), idp.user("prof", externalId="00u9")
    if is_linked:
        call(sub="00u9", preferred_username="prof")
    assert call(sub="00u1", preferred_username="prof").user_id == person("student").pk


def test_a_second_account_may_share_the_address_of_a_provisioned_person_who_is_active(idp, call):
    ada, address = idp.user("ada", emails=[{"value": "ada@north.example"}]), verified("ada@north.example")
    call(**address)
    assert call(sub="s-2", preferred_username="robot", **address).user_id == person("robot").pk
    idp.change(f"Users/{ada}", op("replace", "active", False))
    with pytest.raises(SignInRefused):
        call(sub="s-3", preferred_username="comeback", **address)


def test_a_number_that_is_both_a_subject_and_an_external_id_proves_nothing(idp, call):
    idp.user("lovelace", externalId="42")
    assert call(sub="42").user_id != person("lovelace").pk


@pytest.mark.parametrize("agreeing", [{"externalId": "s-1"}, {"emails": [{"value": "Prof@north.example"}]}])
def test_a_push_adopts_someone_whose_subject_or_verified_address_agrees(idp, browser, agreeing):
    browser.sign_in(preferred_username="prof", **verified("prof@north.example"))
    idp.group("Lab NLP Leads", idp.user("prof", **agreeing))
    assert (roles_of("prof"), person("prof").identities.count()) == ({("team_admin", "nlp", "scim")}, 1)


@pytest.mark.parametrize("name", ["prof", "prof@north.example"])
@pytest.mark.parametrize("is_same", [True, False])
def test_any_other_push_gets_409_until_an_admin_who_sees_both_decides(idp, browser, master, name, is_same):
    browser.sign_in(preferred_username=name, **verified("eve@north.example"))
    member, real = person(name), {"externalId": "00u9", "emails": [{"value": "prof@north.example"}]}
    assert refusal(push(idp, name.upper(), **real)) == (409, "uniqueness")
    (asked,) = waiting(master)
    assert (asked["subject"], asked["addresses"]) == ("00u9", ["prof@north.example"])
    assert [(own["subject"], own["address"]) for own in asked["user_identities"]] == [
        ("s-1", "eve@north.example")
    ]

    assert decide(master, asked["id"], "confirm" if is_same else "reject") == 204
    idp.group("Lab NLP Leads", idp.user(name, **real))
    assert (person(name) == member, member.bindings.exists(), waiting(master)) == (is_same, is_same, [])
    assert browser.who["user"] == (name if is_same else f"{name}+{member.pk}")


def test_a_confirmation_covers_only_the_push_that_the_admin_saw(idp, master):
    tokens.create_token(OPERATOR, admin_by_hand())
    assert push(idp, "root", externalId="00u1").status_code == 409
    decide(master, waiting(master)[0]["id"], "confirm")
    assert push(idp, "root", externalId="00u2").status_code == 409


def test_the_migration_finds_the_people_that_earlier_pushes_took_over(idp):
    admin_by_hand("Root")
    idp.change(f"Users/{idp.user('root')}", op("replace", "userName", "renamed"))
    idp.send("DELETE", f"Users/{idp.user('ada')}")
    idp.user("ada")
    Resource.objects.update(adopted_as="")
    import_module("accounts.scim.migrations.0002_adopted_as").mark_adopted(apps, None)
    assert dict(Resource.objects.values_list("folded_name", "adopted_as")) == {"renamed": "Root", "ada": ""}


def test_the_console_does_not_hand_a_disabled_persons_link_to_a_new_holder_of_the_name(browser, provider):
    browser.sign_in()
    people.disable_user(OPERATOR, person("ada"))
    admin = Browser(provider)
    admin.post(f"/console/link/{session_store.create_login_link(OPERATOR)}")
    form = {"name": "Ada", "csrf_token": admin.who["csrf_token"]}
    assert "the name of ada, who was disabled" in admin.post("/console/new/person", form, "multipart").text
    assert User.objects.get(name="ada").disabled


def test_a_push_finds_whoever_signed_in_first_under_another_name_by_their_subject(idp, call):
    before = call(sub="00u1").user_id
    idp.user("lovelace", externalId="00u1", active=False)
    assert person("lovelace").pk == before
    with pytest.raises(SignInRefused):
        call(sub="00u1")


def test_someone_without_a_role_is_told_to_be_added_by_the_address_that_they_can_prove(browser):
    address = verified("ada@north.example")
    assert "invite ada@north.example." in reason(browser.sign_in(groups=[], **address))
    browser.sign_in(**address)
    assert "invite ada@north.example" in reason(Browser(browser.provider).sign_in(groups=[], **address))


PROF = "prof@north.example"


def give_role(master, cast):
    return master.put(f"/admin/users/{PROF}/roles", {"role": "team_admin", "team": cast.nlp.name})


@pytest.mark.parametrize("claims", [{}, {"email": PROF}, verified("kay@north.example")])
def test_an_address_that_someone_chose_as_their_name_gets_nothing_meant_for_its_owner(
    browser, cast, master, claims
):
    browser.sign_in(preferred_username=PROF, **claims)
    assert browser.who["user"] == PROF
    given = [give_role(master, cast), master.post("/admin/keys", {"team": cast.nlp.name, "owner": PROF})]
    assert [answer.status_code for answer in given] == [409, 409]
    assert "has not verified that address" in given[0].json()["error"]["message"]
    assert outcomes_of(bring_in(PROF.upper(), cast.nlp)) == ["invited"]
    assert not RoleBinding.objects.filter(user__name=PROF).exists()


@pytest.mark.parametrize("proof", ["at first", "later", "admin", "push"])
def test_an_address_that_is_proven_can_be_given_roles(browser, cast, master, idp, proof):
    browser.sign_in(preferred_username=PROF, **(verified(PROF) if proof == "at first" else {}))
    identity = Identity.objects.get()
    if proof == "later":
        browser.sign_in(preferred_username="renamed", **verified(PROF))
    elif proof == "admin":
        master.put(
            f"/admin/users/{PROF}/identities", {"issuer": identity.issuer, "subject": identity.subject}
        )
    elif proof == "push":
        push(idp, PROF, externalId=identity.subject)
    assert give_role(master, cast).status_code == 200


def test_an_assigned_name_does_not_join_whoever_chose_it_at_another_provider(browser, configure, provider):
    browser.sign_in(preferred_username=PROF)
    Identity.objects.update(issuer="https://other.example")
    configure(block(provider, f"assigns_names = true\n{ROLES}"))
    assert NO_PROOF in reason(Browser(provider).sign_in(sub="s-2", preferred_username=PROF))
    assert person(PROF).name_is_unproven


def test_one_subjects_proof_does_not_cover_another_that_chose_the_name(browser, cast, master, provider):
    browser.sign_in(preferred_username=PROF)
    Identity.objects.update(issuer="https://other.example")
    master.put(f"/admin/users/{PROF}/identities", {"issuer": provider.issuer, "subject": "s-2"})
    assert Browser(provider).sign_in(sub="s-2", **verified(PROF)).status_code == 302
    assert give_role(master, cast).status_code == 409


def test_whoever_chose_an_address_keeps_nothing_of_the_account_once_unlinked(browser, cast, master, provider):
    browser.sign_in(preferred_username=PROF)
    csrf = {"x-csrf-token": browser.who["csrf_token"]}
    token = browser.post(f"/admin/users/{PROF}/tokens", {}, headers=csrf).json()["token"]
    key = browser.post("/admin/keys", {"team": "nlp", "owner": PROF}, headers=csrf).json()["id"]

    master.delete(f"/admin/users/{PROF}/identities")
    Browser(provider).sign_in(sub="s-2", **verified(PROF))

    assert give_role(master, cast).status_code == 200
    assert api_client(token).get("/admin/whoami").status_code == 401
    assert master.get(f"/admin/keys/{key}").json()["revoked_at"]


@pytest.mark.parametrize("chosen", [PROF.upper(), PROF.replace("@", "\N{FULLWIDTH COMMERCIAL AT}")])
def test_tidying_the_spelling_of_an_unproven_address_does_not_confirm_it(browser, cast, master, chosen):
    browser.sign_in(preferred_username=chosen)
    people.rename_user(OPERATOR, person(PROF), PROF)
    assert give_role(master, cast).status_code == 409


def test_the_page_that_confirms_a_name_says_who_would_get_it(browser, provider):
    browser.sign_in(preferred_username=PROF, **verified("eve@north.example"))
    admin = Browser(provider)
    admin.post(f"/console/link/{session_store.create_login_link(OPERATOR)}")
    page = admin.get(f"/console/people/{PROF}/confirm-name").text
    assert f"s-1 at {provider.issuer}, whose verified address is eve@north.example" in page
    form = {"csrf_token": browser.who["csrf_token"]}
    assert browser.post(f"/console/people/{PROF}/confirm-name", form, "multipart").status_code == 403
    assert person(PROF).name_is_unproven


def test_a_subject_that_can_prove_nothing_costs_no_query(db, django_assert_num_queries):
    with django_assert_num_queries(0):
        linking.note_address(OPERATOR, ProviderSubject("https://idp.example", "s-1", 0, PROF))
