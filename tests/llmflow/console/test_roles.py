import base64
import html
import re
from datetime import timedelta

from django.core.files.uploadedfile import SimpleUploadedFile
from django.utils import timezone

from accounts.models import Invitation, ProviderGroups, User
from accounts.services import people, roles
from tests.llmflow.console.conftest import errors_in
from tests.support.accounts import OPERATOR

ADD = "teams/nlp/add-people"


def members_of(team):
    return set(team.bindings.filter(role="member").values_list("user__name", flat=True))


def hidden_in(response):
    found = re.findall(r'type="hidden" name="([\w-]+)" value="([^"]*)"', response.text)
    return {name: html.unescape(value) for name, value in found}


def test_an_upload_is_previewed_then_confirmed_and_its_links_can_be_downloaded(world):
    lead, saved = (
        world.visit("team_admin"),
        "Class\r\nName;E-Mail\r\nZoë;=zoe@lab.example\r\n".encode("cp1252"),
    )
    preview = lead.post(ADD, file=SimpleUploadedFile("class.csv", saved), role="member", ends_at="2999-06-30")
    assert "1 person to invite, 1 entry left out." in preview.text
    assert "Class\r\nName;E-Mail" in lead.post(ADD, **hidden_in(preview), change="1").text
    assert not Invitation.objects.exists()
    file = re.search(r"base64,(.*?)\"", lead.post(ADD, **hidden_in(preview)).text)[1]
    assert base64.b64decode(file).decode("utf-8-sig").startswith("email,link\n'=zoe@lab.example,http://")
    assert str(Invitation.objects.get().ends_at) == "2999-06-30 23:59:59+00:00"
    assert (
        "not both"
        in errors_in(lead.post(ADD, names="a", file=SimpleUploadedFile("a", b"b"), role="member"))["file"]
    )


def test_confirming_does_only_what_was_previewed(world):
    lead = world.visit("team_admin")
    preview = lead.post(ADD, names="other_member, team_viewer", role="member")
    people.disable_user(OPERATOR, world.other_member)
    again = lead.post(ADD, **hidden_in(preview))
    assert (again.status_code, members_of(world.nlp)) == (409, {"member", "colleague"})
    lead.post(ADD, **hidden_in(again))
    assert "1 person added, 1 entry left out." in lead.get("teams/nlp/people").text


def test_accounts_are_created_only_when_asked_for_and_the_counts_are_true(world):
    head, fields = world.visit("org_admin"), {"names": "Staff\nmember; COLLEAGUE\nAda King", "role": "member"}
    head.confirm(ADD, **fields)
    assert "2 people already there, 2 entries left out." in head.get("teams/nlp/people").text
    assert not User.objects.named("staff")
    head.confirm(ADD, **fields, create="on")
    assert members_of(world.nlp) == {"member", "colleague", "Staff"}


def test_each_role_shows_its_source_and_removing_one_says_what_stays(world):
    lead, by_token = world.visit("team_admin"), User.objects.create(name="by-token")
    for user in (by_token, world.colleague):
        ProviderGroups.objects.create(
            user=user, source="jwt", team=world.nlp, lapses_at=timezone.now() + timedelta(9)
        )
    rows = [(str(row.user), row.source) for row in lead.get("teams/nlp/people").context["listing"]]
    group = "a group at their provider"
    assert rows[:3] == [("by-token", group), ("colleague", group), ("colleague", "an admin")]
    assert "by-token" not in world.visit("member").get("teams/nlp/people").text
    assert [row["people"] for row in lead.get("teams").context["rows"]] == [5]
    assert "Member · nlp" in world.visit("proxy_admin").get("people", q="by-token").text
    dialog = lead.get(f"roles/{world.role.pk}/remove").text
    assert f"stays member of nlp, since {group}" in dialog and "no longer" not in dialog


def test_changing_a_role_saves_only_what_was_changed_on_the_form(world):
    lead, path = world.visit("team_admin"), f"roles/{world.role.pk}/change"
    shown = hidden_in(lead.get(path))
    roles.change_role(OPERATOR, world.role, ends_at=(end := timezone.now() + timedelta(days=9)))
    lead.post(path, **shown, role="viewer", ends_at="")
    assert list(world.colleague.bindings.values_list("role", "ends_at")) == [("viewer", end)]


def test_giving_up_ones_own_admin_role_is_warned_of_unless_one_can_take_it_back(world):
    own, lower = (
        world.org_admin.bindings.get(),
        roles.grant_role(OPERATOR, world.org_admin, "team_admin", world.nlp),
    )
    head = world.visit("org_admin")
    for change in ("remove", "change"):
        warned = [
            "your own admin role" in head.get(f"roles/{held.pk}/{change}").text for held in (own, lower)
        ]
        assert warned == [True, False]


def test_a_keys_page_says_when_it_stops_only_if_every_role_that_allows_it_ends(world):
    member, path = world.visit("member"), f"keys/{world.key.pk}"
    roles.change_role(OPERATOR, world.member.bindings.get(), ends_at=timezone.now() + timedelta(days=9))
    assert "membership ends" in member.get(path).text
    roles.grant_role(OPERATOR, world.member, "org_admin", world.north)
    assert "membership ends" not in member.get(path).text
