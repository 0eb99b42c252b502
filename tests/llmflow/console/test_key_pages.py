"""What a key's pages say of it, and which models they suggest."""

from datetime import timedelta

from django.utils import timezone

from accounts.models import Key
from accounts.services import keys, restrictions, rotation
from llmflow.core.config.secrets import SecretError
from llmflow.core.db.queries import run_query
from tests.llmflow.console.conftest import Visitor
from tests.support.accounts import OPERATOR, make_cast, make_key

HOUR = timedelta(hours=1)


def schedule(key):
    return rotation.schedule_rotation(
        OPERATOR, key, every=900 * HOUR, grace_period=HOUR, target="vault:secret/keys/nlp/app#key"
    )


def test_every_allowlist_over_a_key_or_a_team_is_shown(world):
    restrictions.set_allowlist(OPERATOR, world.north, ["192.0.2.0/24"])
    restrictions.set_allowlist(OPERATOR, world.key, ["192.0.2.7"])
    page = world.visit("member").get(f"keys/{world.key}").text
    assert all(text in page for text in ("192.0.2.0/24", "by the organisation", "192.0.2.7/32"))
    assert "192.0.2.0/24" in world.visit("team_admin").get("teams/nlp").text


def test_a_dead_key_shows_no_date_to_come(world):
    lead, year = world.visit("team_admin"), str(timezone.now().year + 7)
    schedule(world.key)
    rotation.rotate_key(OPERATOR, world.key, HOUR)
    keys.edit_key(OPERATOR, world.key, expires_at=timezone.now().replace(year=int(year), month=6, day=1))
    promises = (f"Jun {year}", "Old secret ends", "vault:secret")
    assert all(text in lead.get(f"keys/{world.key}").text for text in promises)
    keys.revoke_key(OPERATOR, world.key)
    pages = lead.get(f"keys/{world.key}").text + lead.get("keys", state="ended").text
    assert not any(text in pages for text in promises)


def test_a_rotation_that_vault_refuses_is_a_warning_until_one_works(world, monkeypatch):
    def refuse(*arguments):
        raise SecretError("permission denied")

    lead, terms = world.visit("team_admin"), schedule(world.key)
    terms.due_at = timezone.now()
    terms.save()
    for write, is_failing in ((refuse, True), (lambda *arguments: None, False)):
        monkeypatch.setattr(rotation, "write_secret", write)
        rotation.rotate_if_due(OPERATOR, world.key)
        assert ("1 key cannot be rotated" in lead.get("").text) is is_failing
        assert ("notebook" in lead.get("keys", state="unrotated").text) is is_failing
        assert ("permission denied" in lead.get(f"keys/{world.key}").text) is is_failing


async def test_the_id_of_a_call_with_a_revoked_key_tells_its_owner_and_lead_why(gateway):
    cast = await run_query(make_cast)
    key, secret = await run_query(lambda: make_key(owner=cast.member))
    await gateway.admin("DELETE", f"keys/{key}")
    path = f"requests/{(await gateway.chat(key=secret)).headers['x-request-id']}"
    await gateway.records()
    readers = (cast.member, cast.team_admin, cast.other_team_admin)
    pages = await run_query(lambda: [Visitor(reader).get(path).text for reader in readers], deadline=60)
    assert ["Give that client a new one" in page for page in pages] == [True, True, False]


def test_a_front_ends_key_is_made_narrowed_and_unmarked_in_the_console(world):
    head = world.visit("org_admin")
    made = head.post("new/key?team=nlp", belongs_to="front-end")
    assert "ENABLE_FORWARD_USER_INFO_HEADERS=true" in made.context["snippets"]["Open WebUI"]
    key = Key.objects.latest("created_at")
    assert (key.owner, key.acts_within) == (None, "org")
    assert f"{key}/rotate" not in world.visit("team_admin").get(f"keys/{key}").text
    for reach, within in (("4", "org"), ("2", "team"), ("", None)):
        head.post(f"keys/{key}/front-end", reach=reach)
        assert Key.objects.get(pk=key.pk).acts_within == within
