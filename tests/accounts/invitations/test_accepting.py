import re
from datetime import timedelta
from urllib.parse import urlsplit

import pytest
import time_machine
from django.core.exceptions import ValidationError
from django.test import Client
from django.utils import timezone

from accounts.identity import sessions
from accounts.identity.models import Identity
from accounts.invitations import guest_links
from accounts.models import Address, Invitation, User
from accounts.services import addresses, offboarding, people, roles, tokens
from tests.support.accounts import OPERATOR
from tests.support.invitations import bring_in
from tests.support.mail import send_waiting

ADA = "ada@lab.example"


def opened(link, browser=None):
    """Opens a link and presses its button. Returns the browser."""
    browser, path = browser or Client(), urlsplit(link).path
    fields = dict(re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', browser.get(path).text))
    browser.answer = browser.post(path, fields)
    return browser


def name_in(browser):
    who = sessions.current(browser.get("/console").wsgi_request)
    return who and who.actor.name


def handed_link(cast, team="nlp"):
    lead = cast.team_admin if team == "nlp" else cast.other_team_admin
    return bring_in(ADA, getattr(cast, team), lead, renew=True).links[ADA]


def mailed_link(relay, team, address=ADA):
    bring_in(address, team, renew=True)
    send_waiting()
    return relay.links_to(address)[-1]


def ada():
    return User.objects.get(name=ADA)


def test_a_handed_link_works_once_proves_nothing_and_can_be_replaced(cast):
    first = opened(link := handed_link(cast))
    assert (name_in(first), name_in(opened(link))) == (ADA, None)
    assert not Address.objects.exists()
    with pytest.raises(ValidationError):
        roles.grant_role(OPERATOR, ada(), "org_admin", cast.north)
    with pytest.raises(ValidationError, match="cannot have a token"):
        tokens.create_token(OPERATOR, ada())
    assert (name_in(opened(handed_link(cast))), name_in(first)) == (ADA, None)


OTHER_RIGHTS = {
    "a role elsewhere": lambda cast: ada().bindings.create(role="member", team=cast.vision),
    "a higher role": lambda cast: ada().bindings.create(role="team_admin", team=cast.nlp),
    "a key elsewhere": lambda cast: cast.chem.keys.create(owner=ada()),
    "an identity": lambda cast: Identity.objects.create(issuer="i", subject="s", user=ada()),
    "a proven name": lambda cast: people.confirm_name(OPERATOR, ada()),
    "the address": lambda cast: addresses.prove(OPERATOR, cast.other_member, ADA, cast.south),
}


@pytest.mark.parametrize("right", OTHER_RIGHTS)
def test_a_link_that_a_lead_saw_never_opens_an_account_with_other_rights(cast, right):
    opened(handed_link(cast))
    link = handed_link(cast)
    OTHER_RIGHTS[right](cast)
    browser = opened(link)
    assert (browser.answer.status_code, name_in(browser)) == (403, None)
    assert Invitation.objects.exists()


@pytest.mark.parametrize("sender", ["team_admin", "proxy_admin", "operator"])
@pytest.mark.parametrize("proof", ["an identity", "a proven name", "mail"])
def test_whoever_opened_a_handed_link_loses_the_account_when_its_owner_arrives(cast, proof, sender, request):
    lead = opened(bring_in(ADA, cast.nlp, getattr(cast, sender, None)).links[ADA])
    assert name_in(lead) == ADA
    if proof == "mail":
        assert name_in(opened(mailed_link(request.getfixturevalue("relay"), cast.chem))) == ADA
    else:
        OTHER_RIGHTS[proof](cast)
    assert name_in(lead) is None


@pytest.mark.parametrize("leaves", ["offboarded", "disabled"])
def test_a_lead_who_leaves_does_not_stay_on_as_a_guest_whom_they_invited(cast, leaves):
    lead = opened(handed_link(cast))
    if leaves == "offboarded":
        offboarding.offboard(OPERATOR, cast.team_admin, cast.north)
    else:
        people.disable_user(OPERATOR, cast.team_admin)
    assert name_in(lead) is None


def test_a_mailed_link_is_no_way_into_an_account_that_an_admin_made_and_gave_roles(cast, relay):
    link = mailed_link(relay, cast.nlp)
    roles.grant_role(OPERATOR, people.create_user(OPERATOR, ADA), "proxy_admin")
    assert name_in(opened(link)) is None
    assert ada().bindings.filter(team=cast.nlp).exists() and not ada().addresses.exists()


def test_someone_signed_in_joins_a_second_team_by_its_link(cast):
    browser = opened(handed_link(cast, "chem"), opened(handed_link(cast)))
    assert (name_in(browser), ada().bindings.count()) == (ADA, 2)


def test_a_forwarded_link_gives_its_mailbox_no_way_into_the_account_that_accepts(world, relay):
    opened(mailed_link(relay, world.chem), world.visit("member").client)
    assert world.member.bindings.filter(team=world.chem).exists()
    assert not world.member.addresses.exists()


def test_a_mailed_link_is_no_way_round_a_provider(cast, relay):
    addresses.prove(OPERATOR, cast.member, ADA, cast.north)
    Identity.objects.create(issuer="i", subject="s", user=cast.member)
    browser = opened(mailed_link(relay, cast.chem))
    assert "Sign in as you usually do" in browser.answer.text
    assert (name_in(browser), cast.member.bindings.count()) == (None, 2)


def test_a_mailed_link_does_not_go_to_someone_who_only_chose_the_address_as_a_name(cast, relay):
    chooser = people.create_user(OPERATOR, ADA, name_is_unproven=True)
    Identity.objects.create(issuer="i", subject="s", user=chooser)
    assert name_in(opened(mailed_link(relay, cast.nlp))).startswith("guest-")
    assert not chooser.bindings.exists()


def test_a_double_click_signs_in_and_another_sites_form_does_not(cast):
    link = handed_link(cast)
    assert Client().post(link, headers={"sec-fetch-site": "cross-site"}).status_code == 403
    Client().post(link, {"showing": "one"})
    (second := Client()).post(link, {"showing": "one"})
    assert name_in(second) == ADA


def ask_for_link(address):
    answer = Client().post("/console/guest-link", {"address": address})
    guest_links.requests.answer()
    send_waiting()
    return answer.status_code, answer.text


def test_only_a_guest_is_mailed_a_sign_in_link_and_the_answer_is_the_same_for_all(cast, relay):
    others = ["linked@lab.example", "left@lab.example", "gone@lab.example"]
    for address in (ADA, *others):
        opened(mailed_link(relay, cast.nlp, address))
    linked, left, gone = (User.objects.get(name=name) for name in others)
    Identity.objects.create(issuer="i", subject="s", user=linked)
    left.bindings.all().delete()
    people.disable_user(OPERATOR, gone)
    roles.grant_role(OPERATOR, people.create_user(OPERATOR, "boss@lab.example"), "proxy_admin")
    relay.received.clear()
    assert (
        len({ask_for_link(each) for each in (ADA.upper(), *others, "boss@lab.example", "no@lab.example")})
        == 1
    )
    assert relay.subjects() == [(ADA, "Your sign-in link")]
    assert name_in(opened(relay.links_to(ADA)[0])) == ADA


def test_sign_in_links_are_bounded_for_a_guest_and_for_a_network(cast, relay, monkeypatch):
    opened(mailed_link(relay, cast.nlp))
    monkeypatch.setattr(guest_links, "BURST_FROM_A_NETWORK", 8)
    monkeypatch.setattr(guest_links, "PER_SECOND_FROM_A_NETWORK", 0)
    monkeypatch.setattr(guest_links, "requests", guest_links.Requests())
    seen = []
    for minutes in (0, 0, 2, 4, 6, 8, 10, 62, 200):
        with time_machine.travel(timezone.now() + timedelta(minutes=minutes)):
            seen.append((ask_for_link(ADA)[0], len(relay.received) - 1))
    assert seen == [*((200, mails) for mails in (1, 1, 2, 3, 4, 5, 5, 6)), (429, 6)]
