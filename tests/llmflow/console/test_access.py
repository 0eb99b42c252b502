from datetime import timedelta

import pytest
from django.utils import timezone

from accounts.actor import Actor
from accounts.models import Key
from accounts.services import keys, people, suspension
from tests.llmflow.console.conftest import errors_in
from tests.support.accounts import OPERATOR


@pytest.mark.parametrize(
    ("fields", "owner"),
    [
        ({}, "team_admin"),
        ({"belongs_to": "team"}, None),
        ({"belongs_to": "other", "owner": "member"}, "member"),
    ],
)
def test_a_new_key_is_its_makers_unless_they_choose_otherwise(world, fields, owner):
    world.visit("team_admin").post("new/key?team=nlp", name="new", **fields)
    assert Key.objects.values_list("owner__name", flat=True).get(name="new") == owner


@pytest.mark.parametrize("fields", [{"belongs_to": "other"}, {"belongs_to": "me", "owner": "member"}])
def test_an_unclear_owner_is_refused(world, fields):
    assert "owner" in errors_in(world.visit("team_admin").post("new/key?team=nlp", **fields))


def test_forms_refuse_a_limit_of_zero_and_offer_suspending(world):
    lead = world.visit("team_admin")
    for path in (f"keys/{world.key}/edit", "new/key?team=nlp", "teams/nlp/member-limits"):
        assert "Suspend" in errors_in(lead.post(path, rpm=0))["rpm"]


def test_the_playground_cannot_charge_a_suspended_key(world):
    member = world.visit("member")
    assert world.key.id in member.get("playground").text
    suspension.suspend_key(OPERATOR, world.key)
    assert world.key.id not in member.get("playground").text
    assert member.post(f"playground/{world.key}").status_code == 404
    assert world.key.id in member.get("keys", state="suspended").text


def test_the_owner_and_their_admins_are_warned_of_a_lapse(world):
    Key.objects.filter(pk=world.key.pk).update(lapses_at=timezone.now() + timedelta(days=13))
    warned = [
        who
        for who in ("member", "team_admin", "other_member")
        if "1 key lapses" in world.visit(who).get("").text
    ]
    assert warned == ["member", "team_admin"]


@pytest.mark.parametrize("who", ["team_admin", "org_admin", "proxy_admin"])
def test_a_key_is_flagged_once_the_admin_who_saw_its_secret_has_gone(world, who):
    def is_flagged():
        return key.id in world.visit().get("keys", state="known").text

    key, _ = keys.create_key(Actor.for_user(admin := getattr(world, who)), team=world.nlp)
    assert not is_flagged()
    people.deactivate_user(OPERATOR, admin)
    assert is_flagged()
    world.visit().post(f"keys/{key}/rotate", grace_period=0)
    assert not is_flagged()
