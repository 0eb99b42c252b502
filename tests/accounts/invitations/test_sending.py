from datetime import timedelta

import pytest
import time_machine
from django.core.exceptions import ValidationError
from django.utils import timezone

from accounts.invitations import plans, sending
from accounts.models import AuditEntry, Invitation, Mail, Offboarding, User
from accounts.services import addresses, people, roles, tree
from tests.support.accounts import OPERATOR
from tests.support.invitations import bring_in, outcomes_of
from tests.support.mail import send_waiting

ADA, KAY = "ada@north.example", "kay@north.example"


def teams_of(user):
    return set(user.bindings.values_list("team__name", flat=True))


def test_each_entry_has_its_own_outcome_and_none_holds_up_the_rest(cast):
    addresses.prove(OPERATOR, cast.team_viewer, ADA, None)
    addresses.prove(OPERATOR, cast.other_member, KAY, cast.south)
    User.objects.create(name="prof@south.example", home_org=cast.south)
    people.disable_user(OPERATOR, people.create_user(OPERATOR, "gone"))
    Offboarding.objects.create(user=cast.org_viewer, org=cast.north)
    expected = {
        "Students": "left_out",
        "new@lab.example": "invited",
        ADA.upper(): "added",
        "team_viewer": "left_out",
        "MEMBER": "already_there",
        KAY: "invited",
        "prof@south.example": "invited",
        "gone": "left_out",
        "org_viewer": "left_out",
        "typo@lab": "left_out",
        "z\ufffd@lab.example": "left_out",
    }
    assert outcomes_of(bring_in("\n".join(expected), cast.nlp, cast.team_admin)) == list(expected.values())
    assert {held.user for held in cast.nlp.bindings.filter(role="member")} == {cast.member, cast.team_viewer}
    assert Invitation.objects.count() == 3


def test_a_lead_cannot_tell_an_address_of_another_organisation_from_an_unknown_one(cast):
    addresses.prove(OPERATOR, cast.other_member, "member@lab.example", None)
    addresses.prove(OPERATOR, cast.other_team_admin, "gone@lab.example", None)
    people.disable_user(OPERATOR, cast.other_team_admin)
    roles.grant_role(OPERATOR, people.create_user(OPERATOR, "named@lab.example"), "member", cast.chem)
    listed = "member@lab.example gone@lab.example named@lab.example unknown@lab.example"
    steps = bring_in(listed, cast.nlp, cast.team_admin).steps
    assert [step[1:] for step in steps] == [("invited", None, "")] * 4

    # Someone who has signed in and has no role yet is waiting for just this.
    addresses.prove(OPERATOR, people.create_user(OPERATOR, "ada"), ADA, None)
    assert outcomes_of(bring_in(ADA, cast.nlp, cast.team_admin)) == ["added"]


def test_a_second_paste_keeps_the_links_unless_it_asks_for_new_ones(cast):
    bring_in(ADA, cast.nlp)
    first = Invitation.objects.get().secret_hash
    assert outcomes_of(bring_in(ADA, cast.nlp)) == ["already_invited"]
    assert Invitation.objects.get().secret_hash == first
    # A link that a lead saw must not come to give a higher role.
    assert outcomes_of(bring_in(ADA, cast.nlp, role="team_admin")) == ["renewed"]
    assert Invitation.objects.get().secret_hash != first
    assert outcomes_of(bring_in(ADA, cast.nlp, cast.team_admin, renew=True)) == ["left_out"]


@pytest.mark.parametrize(
    ("voucher", "teams"), [("north", {"nlp"}), ("south", {"chem"}), (None, {"nlp", "chem"})]
)
def test_an_organisations_provider_proves_an_address_only_for_its_own_invitations(cast, voucher, teams):
    for team in (cast.nlp, cast.chem):
        bring_in(ADA, team)
    ada = people.create_user(OPERATOR, "ada")
    addresses.prove(OPERATOR, ada, ADA.upper(), voucher and getattr(cast, voucher))
    assert teams_of(ada) == teams
    assert Invitation.objects.count() == 2 - len(teams)


@pytest.mark.parametrize("event", ["expiry", "sender left", "withdrawal", "offboarding", "restored team"])
def test_an_invitation_that_has_ended_gives_nothing(cast, event):
    bring_in(ADA, cast.nlp, cast.team_admin if event == "sender left" else None)
    ada = people.create_user(OPERATOR, "ada")
    if event == "sender left":
        roles.remove_role(OPERATOR, cast.team_admin, "team_admin", cast.nlp)
    if event == "withdrawal":
        sending.withdraw(OPERATOR, Invitation.objects.get())
    if event == "restored team":
        tree.disable_team(OPERATOR, cast.nlp)
        tree.create_team(OPERATOR, cast.north, "nlp")
    if event == "offboarding":
        Offboarding.objects.create(user=ada, org=cast.north)
    with time_machine.travel(timezone.now() + timedelta(days=31 if event == "expiry" else 29)):
        addresses.prove(OPERATOR, ada, ADA, None)
    assert not teams_of(ada)


def test_a_new_address_replaces_the_old_one_so_that_its_next_owner_is_not_mistaken(cast):
    for address in (ADA, KAY):
        addresses.prove(OPERATOR, cast.other_member, address, None)
    assert outcomes_of(bring_in(f"{ADA} {KAY}", cast.nlp)) == ["invited", "added"]


def test_the_api_previews_then_mails_and_keeps_no_link(master, relay):
    path, body = "/admin/teams/nlp/invitations", {"people": [ADA, KAY, "member"], "ends_at": "2999-01-01"}
    preview = master.post(path, body | {"preview": True}, format="json").json()
    assert [row["outcome"] for row in preview["people"]] == ["invited", "invited", "end_changed"]
    assert not Invitation.objects.exists()
    assert master.post(path, body | {"plan": "another"}, format="json").status_code == 409
    assert master.post(path, body | {"plan": preview["plan"]}, format="json").json() == preview
    stored = str([list(table.objects.values()) for table in (Mail, Invitation, AuditEntry)])
    relay.answers[KAY] = "550 No such user"
    send_waiting()
    assert relay.links_to(ADA)[0].rpartition("/")[2] not in stored
    listed = master.get(path).json()["data"]
    assert [(row["address"], row["state"]) for row in listed] == [(ADA, "mailed"), (KAY, "mail_failed")]
    renewed = master.post(f"/admin/invitations/{listed[1]['id']}/renew", {"mail": False}, format="json")
    assert "/console/invitation/" in renewed.json()["link"]
    assert not Invitation.objects.get(address=KAY).is_mailed


def test_mail_is_bounded_for_an_address_and_for_a_team(cast, relay, monkeypatch):
    monkeypatch.setattr(plans, "MAX_MAILS_A_DAY_TO_AN_ADDRESS", 2)
    monkeypatch.setattr(sending, "MAX_MAILS_A_DAY_FROM_A_TEAM", 3)
    results = [outcomes_of(bring_in(ADA, cast.nlp, renew=True)) for _ in range(3)]
    assert results == [["invited"], ["renewed"], ["left_out"]]
    with pytest.raises(ValidationError, match="3 invitations a day"):
        bring_in(f"{KAY}, other_member, zoe@north.example", cast.nlp)
    assert teams_of(cast.other_member) == {"chem"}
    send_waiting()
    assert relay.subjects() == [(ADA, "You are invited to nlp")]


def test_addresses_that_differ_in_a_tag_count_as_one_mailbox(cast, relay, monkeypatch):
    monkeypatch.setattr(plans, "MAX_MAILS_A_DAY_TO_AN_ADDRESS", 2)
    tagged = " ".join(f"ada+{tag}@north.example" for tag in "abc")
    assert outcomes_of(bring_in(tagged, cast.nlp)) == ["invited", "invited", "left_out"]
    assert outcomes_of(bring_in(ADA, cast.chem)) == ["left_out"]
    with pytest.raises(ValidationError, match="too many invitations"):
        sending.renew(OPERATOR, Invitation.objects.first())
