"""Who may make a key a front end's, and whom it then acts for."""

from datetime import timedelta

import pytest
from django.core.exceptions import PermissionDenied, ValidationError
from django.utils import timezone

from accounts.actor import Actor
from accounts.callers import caller_of
from accounts.directory import Directory, PersonBarred
from accounts.models import Address, AuditEntry, Key, Offboarding, RoleBinding, Team, User
from accounts.models.keys import Reach
from accounts.services import front_ends, rotation, tokens
from tests.support.accounts import OPERATOR, api_client, make_key
from tests.support.configuration import ROTATION

BARRED = "barred"


@pytest.fixture
def people(cast, configure):
    configure('org "west" {\nshare = 0\ndomains = ["west.example"]\n}')
    cast.lab = Team.objects.create(name="lab", org=cast.north)

    def person(address, *scopes, name=None, vouched=None, role="member", left=None, **fields):
        user = User.objects.create(name=name or address.partition("@")[0], **fields)
        if not name:
            Address.objects.create(user=user, address=address, org=vouched)
        for scope in scopes:
            RoleBinding.objects.create(user=user, role=role, **{scope.kind: scope})
        if left:
            Offboarding.objects.create(user=user, org=left)

    person("colleague@a.example", cast.lab)
    person("both@a.example", cast.lab, cast.nlp)
    person("two@a.example", cast.chem, cast.lab)
    person("chemist@a.example", cast.chem)
    person("viewer@a.example", cast.lab, role="viewer")
    person("head@a.example", cast.north, role="org_admin")
    person("", cast.lab, name="By.Hand@a.example")
    person("", cast.lab, name="unproven@a.example", name_is_unproven=True)
    person("vouched@a.example", cast.lab, cast.chem, vouched=cast.south)
    person("claimed@west.example", cast.chem, vouched=cast.south)
    person("disabled@a.example", cast.nlp, disabled_at=timezone.now())
    person("deactivated@a.example", cast.nlp, deactivated_at=timezone.now())
    person("left@a.example", left=cast.north)
    person("moved@a.example", cast.lab, cast.chem, left=cast.north)
    person("gone@a.example", left=cast.south)
    Address.objects.create(user=cast.other_member, address="colleague@a.example", org=cast.south)
    return cast


def test_a_person_counts_in_their_own_team_within_the_front_ends_reach(people):
    # For the reach of nlp, of north and of the gateway. None is an unknown person.
    expected = {
        "colleague@a.example": [None, "lab", "lab"],
        "both@a.example": ["nlp", "nlp", "nlp"],
        "two@a.example": [None, "lab", "chem"],
        "chemist@a.example": [None, None, "chem"],
        "viewer@a.example": [None, None, None],
        "head@a.example": ["nlp", "nlp", "nlp"],
        "by.hand@a.example": [None, "lab", "lab"],
        "unproven@a.example": [None, None, None],
        "vouched@a.example": [None, None, "chem"],
        "claimed@west.example": [None, None, None],
        "disabled@a.example": [BARRED] * 3,
        "deactivated@a.example": [BARRED] * 3,
        "left@a.example": [BARRED] * 3,
        "moved@a.example": [BARRED, BARRED, "chem"],
        "gone@a.example": [None, None, BARRED],
    }
    key, directory, found = make_key()[0], Directory.read(), {address: [] for address in expected}
    for reach in Reach:
        front_ends.mark(OPERATOR, key, reach)
        front_end = caller_of(key).front_end
        for address, teams in found.items():
            try:
                place = directory.find(address, front_end)
                teams.append(place.user_id and place.team.name)
            except PersonBarred:
                teams.append(BARRED)
    assert found == expected


def test_reading_the_people_who_changed_gives_what_reading_everyone_does(people):
    directory, changed = Directory.read(), [people.other_member.pk, people.member.pk]
    people.other_member.addresses.all().delete()
    Address.objects.create(user=people.member, address="two@a.example")
    directory.update(changed, Directory.read_people(changed))
    assert directory == Directory.read()


def test_only_an_admin_over_all_in_its_reach_gets_a_front_ends_secrets_or_changes_it(cast, master):
    lead, org = (
        api_client(tokens.create_token(OPERATOR, who)[1]) for who in (cast.team_admin, cast.org_admin)
    )
    new = {"team": "nlp", "acts_for_users": True}
    made = [client.post("/admin/keys", new).json() for client in (lead, org, master)]
    assert [key["acts_within"] for key in made] == ["team", "org", "gateway"]
    path = f"/admin/keys/{made[1]['id']}"
    for refused in (
        lead.post(f"{path}/rotate"),
        lead.post(f"{path}/signing-secret"),
        lead.delete(f"{path}/signing-secret"),
        lead.patch(path, {"name": "mine", "acts_for_users": False}),
        org.patch(path, {"acts_for_users": True, "acts_within": "gateway"}),
        lead.post("/admin/keys", new | {"acts_within": "org"}),
    ):
        assert refused.status_code == 403
    assert "has an owner" in master.post("/admin/keys", new | {"owner": "member"}).text
    assert Key.objects.filter(name="").count() == Key.objects.count() == 3
    # A script that sends back what it has read widens nothing.
    assert master.patch(path, {"acts_for_users": True}).json()["acts_within"] == "org"
    secret = org.post(f"{path}/signing-secret").json()["signing_secret"]
    assert secret not in str([*Key.objects.values(), *AuditEntry.objects.values(), org.get(path).json()])
    ordinary = org.patch(path, {"acts_for_users": False}).json()
    assert (ordinary["acts_for_users"], ordinary["has_signing_secret"]) == (False, False)


def test_a_schedule_from_below_does_not_carry_off_a_front_ends_secrets(cast, configure):
    configure(ROTATION)
    key, head = make_key()[0], Actor.for_user(cast.org_admin)
    terms = {"every": timedelta(2), "grace_period": timedelta(1), "target": "vault:secret/keys/nlp/app#key"}
    rotation.schedule_rotation(Actor.for_user(cast.team_admin), key, **terms)
    with pytest.raises(ValidationError, match="below you scheduled"):
        front_ends.mark(head, key)
    rotation.schedule_rotation(head, key, **terms)
    front_ends.mark(head, key)
    with pytest.raises(PermissionDenied):
        rotation.schedule_rotation(Actor.for_user(cast.team_admin), key, **terms)


def test_a_secret_that_a_lead_has_gains_no_reach_beyond_theirs(cast):
    key, head = make_key()[0], Actor.for_user(cast.org_admin)
    rotation.rotate_key(Actor.for_user(cast.team_admin), key)
    front_ends.mark(head, key, Reach.TEAM)
    for grace in (timedelta(1), timedelta()):
        with pytest.raises(ValidationError, match="team_admin has a secret"):
            front_ends.mark(head, key, Reach.ORG)
        rotation.rotate_key(head, key, grace)
    front_ends.mark(head, key, Reach.ORG)
    with pytest.raises(ValidationError, match="org_admin has a secret"):
        front_ends.mark(OPERATOR, key, Reach.GATEWAY)


def test_a_team_that_moves_takes_no_reach_over_an_organisation_along(cast):
    front_ends.mark(Actor.for_user(cast.org_admin), key := make_key()[0])
    Team.objects.filter(name="nlp").update(org=cast.south)
    assert Key.objects.get(pk=key.pk).reach == Reach.TEAM
