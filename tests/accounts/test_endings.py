"""Memberships that end, the mail that warns of endings, and the outbox that carries it."""

from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone

from accounts import mail
from accounts.actor import Actor
from accounts.models import Mail
from accounts.services import addresses, keys, notices, roles, upkeep
from tests.llmflow.leavers.conftest import idp, provider  # noqa: F401
from tests.support.access import NO_ROLE, refusal_of
from tests.support.accounts import OPERATOR, make_key
from tests.support.mail import relay, send_waiting  # noqa: F401

ADA, LEAD = "ada@north.example", "lead@north.example"


def days_later(days):
    return time_machine.travel(timezone.now() + timedelta(days=days))


def test_a_membership_takes_the_keys_of_its_team_with_it_and_a_new_one_brings_them_back(cast, master):
    roles.grant_role(OPERATOR, cast.member, "member", cast.vision)
    here, elsewhere = (make_key(team, owner=cast.member)[1] for team in ("nlp", "vision"))

    def put(**fields):
        return master.put(
            "/admin/users/member/roles", {"role": "member", "team": "nlp"} | fields, format="json"
        )

    end = put(ends_at=(timezone.now() + timedelta(days=2)).isoformat()).json()["ends_at"]
    assert end and put().json()["ends_at"] == end
    assert put(ends_at="2001-01-01").status_code == 400
    assert put(role="viewer", team=None, org="north", ends_at="2999-01-01").status_code == 400
    with days_later(1):
        upkeep.end_memberships()
        assert not refusal_of(here)
    with days_later(3):
        assert Actor.for_user(cast.member).teams_as("member") == {"vision"}
        upkeep.end_memberships()
        assert NO_ROLE in refusal_of(here) and not refusal_of(elsewhere)
        assert put().json()["ends_at"] is None
        assert not refusal_of(here)


def test_each_ending_is_mailed_once_a_week_ahead_to_those_who_can_act(cast, relay):  # noqa: F811
    addresses.prove(OPERATOR, cast.member, ADA, None)
    addresses.prove(OPERATOR, cast.team_admin, LEAD, None)
    end = timezone.now() + timedelta(days=20)
    roles.change_role(OPERATOR, cast.member.bindings.get(), ends_at=end)
    own = [make_key(owner=cast.member, expires_at=end)[0] for _ in range(3)]
    make_key(expires_at=end)
    make_key(owner=cast.member, expires_at=timezone.now() + timedelta(hours=2))
    for days, mails in [(0, 0), (12, 0), (13, 4), (14, 4), (19, 4)]:
        with days_later(days):
            upkeep.give_notices()
            send_waiting()
        assert len(relay.received) == mails
        if days in (12, 14):
            keys.revoke_key(OPERATOR, own.pop())
    assert relay.subjects() == [
        (ADA, f"2 keys expire on {end.date()}"),
        (ADA, f"Your membership of nlp ends on {end.date()}"),
        (LEAD, f"A key expires on {end.date()}"),
        (LEAD, f"A membership of nlp will end on {end.date()}"),
    ]


def test_an_admin_by_a_group_is_warned_too(cast, idp):  # noqa: F811
    idp.browser().sign_in(email=LEAD, email_verified=True)
    make_key(expires_at=timezone.now() + timedelta(days=3))
    upkeep.give_notices()
    assert Mail.objects.get().address == LEAD


def test_moving_an_end_again_and_again_floods_no_mailbox(cast, relay, monkeypatch):  # noqa: F811
    monkeypatch.setattr(notices, "MAX_WARNINGS_A_DAY", 2)
    addresses.prove(OPERATOR, cast.member, ADA, None)
    for minutes in range(4):
        end = timezone.now() + timedelta(days=5, minutes=minutes)
        roles.change_role(OPERATOR, cast.member.bindings.get(), ends_at=end)
        upkeep.give_notices()
    assert Mail.objects.count() == 2
    with days_later(2):
        upkeep.give_notices()
    assert Mail.objects.count() == 3


def test_mail_is_retried_while_that_may_help_and_its_text_is_not_kept(cast, relay, monkeypatch):  # noqa: F811
    relay.answers = {ADA: "451 Later", LEAD: "451 Later", "no@north.example": "550 No such user"}
    assert mail.queue([*relay.answers, cast.member], "One\r\nBcc: x@y.example", "Text", once="a") == 3
    assert mail.queue([ADA], "Again", "Text", once="a") == 0
    monkeypatch.setattr(mail, "MAX_WAITING", 3)
    with pytest.raises(mail.OutboxFull):
        mail.queue([ADA], "Another", "Text", once="b")
    for days, lifted in [(0, ADA), (1, LEAD), (4, None)]:
        with days_later(days):
            send_waiting()
        relay.answers.pop(lifted, None)
    assert relay.subjects() == [(ADA, "One Bcc: x@y.example")]
    assert set(Mail.objects.values_list("sealed", "due_at")) == {("", None)}
