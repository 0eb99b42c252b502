"""A page offers what would work, in the state that its object is in."""

import re
from datetime import timedelta

import pytest
from django.utils import timezone

from accounts.models import Key
from accounts.services import keys, people, tree
from budgets.models import Rollup, TeamRollup, UsageRecord
from tests.llmflow.console.conftest import ISSUER, errors_in
from tests.support.accounts import OPERATOR


def top_of(visitor, path):
    header = visitor.get(path).context["header"]
    return header.state, [link.label for link in header.actions]


@pytest.mark.parametrize(
    "path", ["orgs/former", "teams/former", "teams/nlp/projects/former", "people/former", "keys/jwt-former"]
)
def test_what_has_ended_is_restored_from_its_page(world, path):
    operator = world.visit()
    assert top_of(operator, path)[1] == ["Restore"]
    assert top_of(world.visit("proxy_viewer"), path)[1] == []
    operator.post(f"{path}/restore")
    assert top_of(operator, path)[0] == ""


def test_neither_a_secret_nor_a_disabled_teams_project_can_be_restored(world):
    keys.revoke_key(OPERATOR, world.key)
    tree.disable_team(OPERATOR, world.nlp)
    operator = world.visit()
    for path in (f"keys/{world.key}", "teams/nlp/projects/parser"):
        assert top_of(operator, path)[1] == []
        assert operator.post(f"{path}/restore").status_code == 403


def test_a_team_lists_its_disabled_projects_apart(world):
    listing = world.visit("team_admin").get("teams/nlp", state="disabled").context["listing"]
    assert [project.name for project in listing] == ["former"]


def test_nothing_that_would_be_refused_is_offered_for_a_deactivated_person(world):
    people.deactivate_user(OPERATOR, world.member)
    operator = world.visit()
    assert top_of(operator, "people/member") == (
        "Deactivated",
        ["Rename", "Grant a gateway role", "Offboard"],
    )
    assert top_of(operator, f"keys/{world.key}") == ("Suspended", ["Suspend", "Edit"])


def test_an_expired_key_can_be_extended_but_not_rotated(world):
    Key.objects.update(expires_at=timezone.now() - timedelta(days=1))
    assert top_of(world.visit("team_admin"), f"keys/{world.key}") == ("Expired", ["Suspend", "Edit"])


def test_a_persons_identity_is_shown_only_to_them_and_to_gateway_roles(world):
    visitors = ("member", "proxy_viewer", "org_admin", "team_admin")
    shown = [who for who in visitors if "subject-1" in world.visit(who).get("people/member").text]
    assert shown == ["member", "proxy_viewer"]


def test_a_subject_moves_to_another_person_once_it_is_unlinked(world):
    operator, subject = world.visit(), {"issuer": ISSUER, "subject": "subject-1"}
    refused = operator.post("people/colleague/link-identity", **subject)
    assert "linked to member" in errors_in(refused)["subject"]
    operator.post("people/member/unlink")
    operator.post("people/colleague/link-identity", **subject)
    assert world.colleague.identities.get().subject == "subject-1"


@pytest.mark.parametrize(
    ("who", "label"), [("member", "Try a model"), ("other_member", "Get a first key"), ("org_viewer", None)]
)
def test_a_page_without_calls_offers_a_step_that_the_person_can_take(world, who, label):
    for table in (UsageRecord, Rollup, TeamRollup):
        table.objects.all().delete()
    visitor = world.visit(who)
    for path in ("", "usage", "requests"):
        offered = re.findall("Try a model|Get a first key", visitor.get(path).text)
        assert offered == ([label] if label else []), path
