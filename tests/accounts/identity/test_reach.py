"""What north's provider can do to people who are not north's, given all that it could know about them."""

import contextlib

import pytest
from django.db import transaction
from django.utils import timezone

from accounts import held_roles
from accounts.identity import synthetic_keys
from accounts.identity.refusals import SignInRefused
from accounts.invitations import plans
from accounts.invitations.lists import Entry
from accounts.models import Organisation, Team, User
from accounts.scim.models import Resource
from accounts.services import people, roles, tokens, tree
from llmflow.core import config
from tests.accounts.identity.test_sso import Browser, reason
from tests.accounts.scim.provider import USER, Provider, listed, op
from tests.support.accounts import OPERATOR, api_client, make_key
from tests.support.configuration import MASTER_KEY
from tests.support.providers import SECRET, org_block, scim_token, sso_block

SUBJECT = "subject-of-sam"


def claims(name, address, **more):
    return {"sub": SUBJECT, "preferred_username": name, "email": address, "email_verified": True, **more}


def sign_in(world, org, name, address, **more):
    browser = Browser(getattr(world, org), "" if org == "own" else org)
    browser.answer = browser.sign_in(**claims(name, address, **more))
    browser.person = browser.who and User.objects.get(name=browser.who["user"])
    return browser


def call(world, org, name, address, **more):
    sent = getattr(world, org).claims(**claims(name, address, **more))
    return synthetic_keys.caller_for(config.current().jwt_blocks[org], sent, org)


def push(org, name, address, **more):
    body = {"schemas": [USER], "userName": name, "externalId": SUBJECT, "emails": [{"value": address}]}
    return Provider(scim_token(org)).send("POST", "Users", body | more)


def pushed(org, name, address):
    scim_id = push(org, name, address).json()["id"]
    Provider(scim_token(org)).group("Lab", scim_id)
    return Resource.objects.get(scim_id=scim_id).person


def by_hand(name, role=None, team=None):
    person = people.create_user(OPERATOR, name)
    return with_role(person, role, team) if role else person


def with_role(person, role, team=None):
    roles.grant_role(OPERATOR, person, role, team and Team.objects.get(name=team))
    return person


def south():
    return Organisation.objects.get(name="south")


def with_lapsed_groups(person):
    person.provider_groups.update(lapses_at=timezone.now())
    return person


def admin_of_south(person):
    roles.grant_role(OPERATOR, person, "org_admin", south())
    return person


def state_of(person):
    person = User.objects.get(pk=person.pk)
    tied = (person.identities, person.addresses, person.keys, person.tokens, person.sessions)
    resources = Resource.objects.filter(person=person).values("org", "document", "version")
    return (
        User.objects.values().get(pk=person.pk),
        held_roles.roles_held([person.pk])[person.pk],
        [list(rows.values()) for rows in (*tied, person.provider_groups)],
        list(resources),
    )


def by_signing_in(world, name, address, sam):
    browser = sign_in(world, "north", name, address)
    assert browser.person != sam
    assert not browser.person or browser.who["roles"] == [{"role": "team_admin", "org": None, "team": "nlp"}]
    return browser.person is not None


def by_an_access_token(world, name, address, sam):
    with contextlib.suppress(SignInRefused):
        caller = call(world, "north", name, address)
        assert caller.user_id != sam.pk and caller.team == "nlp"
        return True
    return False


def by_pushing_and_ending(world, name, address, sam):
    north, created = Provider(scim_token("north")), push("north", name, address)
    if created.status_code == 201:
        north.group("Lab", scim_id := created.json()["id"])
        north.change(f"Users/{scim_id}", op("replace", "userName", "x"), op("replace", "active", False))
        assert north.send("DELETE", f"Users/{scim_id}").status_code == 204
    return created.status_code == 201


def by_renaming_its_own(world, name, address, sam):
    north = Provider(scim_token("north"))
    return north.patch(f"Users/{north.user('x')}", op("replace", "userName", name)).status_code == 200


SOUTHS, NORTHS = "sam@south.example", "sam@north.example"
# Who Sam is: their address, and what makes them.
STRANGERS = {
    "signs in at south": (SOUTHS, lambda world: sign_in(world, "south", "sam", SOUTHS).person),
    "pushed by south": (SOUTHS, lambda world: pushed("south", SOUTHS, SOUTHS)),
    "south's, with a role in north alone": (
        SOUTHS,
        lambda world: with_role(
            Resource.objects.get(scim_id=push("south", "sam", SOUTHS).json()["id"]).person, "member", "nlp"
        ),
    ),
    "added to south by hand": (SOUTHS, lambda world: by_hand("sam", "member", "chem")),
    "north's guest from south": (SOUTHS, lambda world: by_hand(SOUTHS, "member", "nlp")),
    "no role yet": (NORTHS, lambda world: by_hand("sam")),
    "gateway admin": (NORTHS, lambda world: with_role(by_hand("sam", "member", "nlp"), "proxy_admin")),
    "gateway admin with north's address": (NORTHS, lambda world: by_hand(NORTHS, "proxy_admin")),
    "gateway admin by a group": (NORTHS, lambda world: sign_in(world, "own", NORTHS, NORTHS).person),
    "gateway admin who has been away": (
        NORTHS,
        lambda world: with_lapsed_groups(sign_in(world, "own", NORTHS, NORTHS).person),
    ),
    "south's admin with north's address": (NORTHS, lambda world: admin_of_south(by_hand(NORTHS))),
}
WAYS = [by_signing_in, by_an_access_token, by_pushing_and_ending, by_renaming_its_own]


@pytest.mark.long
@pytest.mark.parametrize("who", STRANGERS)
def test_the_same_name_address_and_subject_at_north_are_someone_else(institutions, who):
    address, make = STRANGERS[who]
    sam = make(institutions)
    tokens.create_token(OPERATOR, sam)
    before = state_of(sam)
    for way in WAYS:
        for name in sorted({"sam", sam.name}):
            with transaction.atomic():
                # A refusal would tell north that Sam exists, and keep out its own person of that name.
                assert way(institutions, name, address, sam), (way, name)
                assert state_of(sam) == before, (way, name)
                transaction.set_rollback(True)


@pytest.mark.parametrize("other", ["south", "own"])
def test_a_scim_token_finds_nothing_that_another_sent(institutions, other):
    sam, north = pushed(other, SOUTHS, SOUTHS), Provider(scim_token("north"))
    user, group = Resource.objects.order_by("pk").values_list("scim_id", flat=True)
    before = state_of(sam)
    for path in ("Users", "Groups", ""):
        assert north.get(path).json()["totalResults"] == 0
        assert north.get(path, filter=f'id eq "{user}" or id eq "{group}"').json()["totalResults"] == 0
        assert north.send("POST", f"{path}/.search".lstrip("/"), {}).json()["totalResults"] == 0
    for path in (f"Users/{user}", f"Groups/{group}"):
        statuses = {north.send(method, path, {}).status_code for method in ("GET", "PUT", "PATCH", "DELETE")}
        assert statuses == {404}
    assert north.members(lab := north.group("Lab", user, group)) == []
    assert north.patch(f"Groups/{lab}", op("add", "members", listed(user))).status_code == 400
    assert state_of(sam) == before
    assert Provider(scim_token(other)).get("Groups").json()["totalResults"] == 1


def test_what_north_pushes_catches_nobody_who_signs_in_elsewhere(institutions):
    bait = pushed("north", "sam", SOUTHS)
    for org in ("south", "own"):
        with transaction.atomic():
            assert sign_in(institutions, org, "sam", SOUTHS).person not in (bait, None)
            transaction.set_rollback(True)
    assert not bait.addresses.exists()


def test_an_issuer_that_two_share_gives_neither_the_others_people(institutions, configure, tmp_path):
    shared = org_block(tmp_path, "north", "nlp", institutions.south.issuer)
    configure(base=institutions.file(north=shared.replace('audience      = "llmflow"', 'audience = "n"')))
    institutions.north = institutions.south
    call(institutions, "south", "sam", SOUTHS)
    before = state_of(sam := sign_in(institutions, "south", "sam", SOUTHS).person)
    assert "does not sign in through north" in reason(sign_in(institutions, "north", "sam", SOUTHS).answer)
    assert not by_an_access_token(institutions, "sam", SOUTHS, sam)
    assert by_pushing_and_ending(institutions, "sam", SOUTHS, sam)
    assert state_of(sam) == before


def test_someone_with_norths_address_and_a_role_in_south_takes_a_gateway_admins_word(institutions):
    before, master = state_of(sam := by_hand(NORTHS, "member", "chem")), api_client(MASTER_KEY)
    assert not any(way(institutions, NORTHS, NORTHS, sam) for way in WAYS)
    assert state_of(sam) == before
    request = master.get("/admin/link-requests").json()["data"][0]
    assert (request["org"], request["source"]) == ("north", "sign_in")
    assert master.post(f"/admin/link-requests/{request['id']}/confirm").status_code == 204
    assert sorted(sign_in(institutions, "north", "sam", NORTHS).roles) == ["member", "team_admin"]


def test_norths_person_never_becomes_a_gateway_admin_whom_north_controls(institutions):
    sam, north = pushed("north", NORTHS, NORTHS), Provider(scim_token("north"))
    at_north = sign_in(institutions, "north", NORTHS, NORTHS)
    refused = api_client(MASTER_KEY).put(f"/admin/users/{NORTHS}/roles", {"role": "proxy_admin"}, "json")
    assert refused.status_code == 409 and "separate account" in refused.text
    assert "proxy_admin" in sign_in(institutions, "own", NORTHS, NORTHS).roles
    before, path = state_of(sam), f"Users/{sam.provisioned.scim_id}"
    assert at_north.person == sam and at_north.who is None
    assert not by_signing_in(institutions, NORTHS, NORTHS, sam)
    assert not by_an_access_token(institutions, NORTHS, NORTHS, sam)
    assert north.patch(path, op("replace", "active", False)).status_code == 403
    assert north.send("DELETE", path).status_code == 403
    assert state_of(sam) == before


def test_norths_person_joins_a_team_of_souths_but_gets_no_role_over_south(institutions):
    sam, master = pushed("north", NORTHS, NORTHS), api_client(MASTER_KEY)
    path = f"/admin/users/{NORTHS}/roles"
    for role in ("org_admin", "viewer"):
        assert "separate account" in master.put(path, {"role": role, "org": "south"}).text
        (step,) = plans.plan(OPERATOR, [Entry(1, NORTHS, NORTHS)], plans.Terms(south(), role))
        assert step.outcome == plans.Outcome.LEFT_OUT
    assert master.put(path, {"role": "org_admin", "org": "north"}).status_code == 200
    assert master.put(path, {"role": "member", "team": "chem"}).status_code == 200
    assert sign_in(institutions, "north", "sam", NORTHS).person == sam
    # An admin token that north's provider made as Sam would outlast this.
    tree.disable_org(OPERATOR, sam.home_org)
    assert "separate account" in master.put(path, {"role": "proxy_admin"}).text


def test_a_name_that_north_took_over_catches_nobody_who_is_assigned_it_elsewhere(institutions, configure):
    role = 'value = "lab"\nrole = "member"\nteam = "chem"'
    own = sso_block(institutions.own.issuer, role, f"{SECRET}\nassigns_names = true")
    configure(base=institutions.file(own=own))
    bait = by_hand("sam", "member", "nlp")
    assert pushed("north", "sam", NORTHS) == bait
    assert "a name alone does not open it" in reason(sign_in(institutions, "own", "sam", SOUTHS).answer)
    kim = sign_in(institutions, "north", "kim@north.example", "", sub="s-kim").person
    assert sign_in(institutions, "own", kim.name, "").person == kim


def test_north_gets_no_address_of_souths_by_tidying_a_look_alike(institutions):
    by_hand(disguised := SOUTHS.replace("@", "\N{FULLWIDTH COMMERCIAL AT}"), "member", "nlp")
    scim_id = push("north", disguised, NORTHS).json()["id"]
    Provider(scim_token("north")).change(f"Users/{scim_id}", op("replace", "userName", SOUTHS))
    assert Resource.objects.get(scim_id=scim_id).person.name == f"{SOUTHS}@north"


def test_a_block_gives_nothing_in_a_team_that_is_not_the_organisations(institutions, configure, tmp_path):
    Team.objects.create(name="made-by-api", org=Organisation.objects.get(name="south"))
    north = org_block(tmp_path, "north", "nlp", institutions.north.issuer, gives="made-by-api")
    configure(base=institutions.file(north=north))
    sam = pushed("north", "sam", NORTHS)
    assert "no role" in reason(sign_in(institutions, "north", "sam", NORTHS).answer)
    assert not by_an_access_token(institutions, "sam", NORTHS, sam)
    assert held_roles.roles_held([sam.pk])[sam.pk] == []


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: pushed("north", "sam", NORTHS), "sam@north"),
        (lambda: pushed("north", NORTHS, NORTHS), NORTHS),
        (lambda: pushed("own", NORTHS, NORTHS), NORTHS),
        (lambda: by_hand(NORTHS, "member", "nlp"), NORTHS),
        (lambda: by_hand("sam", "member", "nlp"), "sam"),
        (lambda: by_hand("sam@north"), "sam@north"),
    ],
)
def test_norths_own_people_are_one_person_by_every_way_in(institutions, make, name):
    sam = make()
    assert sign_in(institutions, "north", "sam", NORTHS).person == sam
    assert call(institutions, "north", "sam", NORTHS).user_id == sam.pk
    sam.refresh_from_db()
    assert (sam.name, sam.home_org.name) == (name, "north")


def test_scim_finds_someone_who_has_signed_in_and_ends_their_access(institutions):
    browser = sign_in(institutions, "north", "sam", NORTHS)
    key, _ = make_key(owner=browser.person)
    assert push("north", "sam", NORTHS, active=False).status_code == 201
    assert (User.objects.get().name, browser.who) == ("sam@north", None)
    key.owner.refresh_from_db()
    assert key.owner.disabled


def test_people_follow_blocks_that_move_from_the_top_level_into_their_org(institutions, configure):
    role = 'value = "lab"\nrole = "member"\nteam = "nlp"'
    top = sso_block(institutions.north.issuer, role) + 'scim { token_file = "own.token" }'
    configure(base=institutions.file(north='org "north" { share = 0.25 }', own=top))
    institutions.own = institutions.north
    sam = pushed("own", "sam", "sam@mail.example")
    assert sign_in(institutions, "own", "sam", "sam@mail.example").person == sam
    configure(base=institutions.file(own=""))
    assert push("north", "sam", "sam@mail.example").status_code == 201
    assert sign_in(institutions, "north", "sam", "sam@mail.example").person == sam == User.objects.get()
