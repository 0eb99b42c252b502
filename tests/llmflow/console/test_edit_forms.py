"""A form that was opened before someone else's change."""

from datetime import timedelta

from django.utils import timezone

from accounts.actor import Actor
from accounts.services import keys, restrictions
from tests.llmflow.console.conftest import errors_in


def filled(response):
    """What a browser would send."""
    return {field.name: field.value() for field in response.context["form"] if field.value() is not None}


def test_a_save_leaves_what_someone_else_changed_meanwhile(world):
    lead, other, sooner = world.visit("team_admin"), Actor.for_user(world.team_admin), timezone.now()
    restrictions.set_allowlist(other, world.nlp, ["192.0.2.0/24", "203.0.113.0/24"])
    edits = {
        f"keys/{world.key}/edit": {"name": "renamed"},
        "teams/nlp/member-limits": {"tpm": 900},
        "teams/nlp/models": {},
        "teams/nlp/allowlist": {"cidrs": "192.0.2.0/24\r\n203.0.113.0/24"},
    }
    opened = {path: filled(lead.get(path)) for path in edits}
    keys.edit_key(other, world.key, rpm=3, expires_at=(sooner := sooner + timedelta(days=1)))
    restrictions.set_member_limits(other, world.nlp, rpm=5)
    restrictions.set_models(other, world.nlp, ["coder"])
    restrictions.set_allowlist(other, world.nlp, ["192.0.2.0/24"])
    assert [lead.post(path, **opened[path] | edits[path]).status_code for path in edits] == [303] * 4
    key, team = world.key, world.nlp
    key.refresh_from_db(), team.refresh_from_db()
    assert (key.name, key.rpm, key.expires_at) == ("renamed", 3, sooner)
    assert team.member_limits == {"rpm": 5, "tpm": 900}
    assert (team.allowed_models, team.allowlist) == (["coder"], ["192.0.2.0/24"])


def test_a_field_that_both_changed_is_refused_once_and_says_what_stands(world):
    lead, path = world.visit("team_admin"), "teams/nlp/models"
    opened = filled(lead.get(path))
    restrictions.set_models(Actor.for_user(world.team_admin), world.nlp, ["coder"])
    refused = lead.post(path, **opened | {"models": ["chat"]})
    assert "changed this to coder" in errors_in(refused)["models"]
    assert lead.post(path, **filled(refused)).status_code == 303
    world.nlp.refresh_from_db()
    assert world.nlp.allowed_models == ["chat"]
