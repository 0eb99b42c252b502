"""Forms do what they say, and explain themselves when they cannot."""

import html
import re
from datetime import timedelta

import pytest
from django.utils import timezone

from accounts.credentials import digest
from accounts.models import Key
from accounts.services import keys, people, restrictions
from budgets import services
from budgets.models import Budget
from proxy.declared.apply import apply
from tests.llmflow.console.conftest import SETTINGS, errors_in, secret_in
from tests.support.accounts import OPERATOR, make_key
from tests.support.configuration import model


@pytest.mark.parametrize(
    ("who", "path", "fields", "field", "words"),
    [
        ("org_admin", "new/team", {"org": "north", "name": "chem"}, "name", "in use"),
        ("org_admin", "new/team", {"org": "north", "name": "a/b"}, "name", "Use "),
        ("team_admin", "teams/nlp/allowlist", {"cidrs": "192.0.2.0/24 campus"}, "cidrs", "CIDR"),
        ("team_admin", "new/key", {"owner": "other_member"}, "owner", "no such person"),
        ("member", "new/key", {"expires_at": "2001-01-01T00:00"}, "expires_at", "passed"),
        ("member", "new/key", {"expires_at": "9999-12-31T23:59-12:00"}, "expires_at", "Use a year"),
        ("member", "new/key", {"rpm": "9" * 30}, "rpm", "less than"),
        (
            "org_admin",
            "new/budget?kind=team&name=vision",
            {"period": "day", "max_cost": "7", "soft_limit": "8"},
            "soft_limit",
            "may not",
        ),
    ],
)
def test_a_refusal_stands_beside_its_field_and_the_input_is_kept(world, who, path, fields, field, words):
    response = world.visit(who).post(path, **fields)
    assert words in errors_in(response)[field]
    assert f'id="id_{field}_error"' in response.text
    assert fields[field] in response.text


def test_a_secret_is_shown_once_and_never_cached(world):
    member = world.visit("member")
    response = member.post("new/key", name="second", project="parser")
    key = Key.objects.get(secret_hash=digest(secret := secret_in(response)))
    assert (key.owner, key.project, response["Cache-Control"]) == (world.member, world.project, "no-store")
    assert not any(secret in member.get(path).text for path in ("keys", f"keys/{key}", f"keys/{key}/history"))


def test_the_snippets_name_a_model_that_the_team_may_use(world):
    restrictions.set_models(OPERATOR, world.nlp, ["coder"])
    member = world.visit("member")
    assert all("coder" in code for code in member.post("new/key").context["snippets"].values())
    assert [row["model"].name for row in member.get("models").context["rows"]] == ["coder"]


def test_a_keys_page_gives_each_clients_settings_without_the_secret(world):
    member = world.visit("member")
    member.post("new/key")
    page = member.get(f"keys/{Key.objects.latest('created_at')}").text
    assert "export ANTHROPIC_AUTH_TOKEN=YOUR_KEY" in page
    assert "/models/chat/v1/completions" in page


def test_saving_a_key_changes_only_what_was_edited(world):
    keys.edit_key(OPERATOR, world.key, tags=["grant"], rpm=5)
    member, path, expires_at = world.visit("member"), f"keys/{world.key}/edit", world.key.expires_at
    member.post(path, name="renamed", rpm=5, expires_at=f"{expires_at:%Y-%m-%dT%H:%M:%S}")
    world.key.refresh_from_db()
    assert (world.key.name, world.key.tags, world.key.expires_at) == ("renamed", ["grant"], expires_at)
    assert "extend a key's life" in errors_in(member.post(path, rpm=5))["expires_at"]


def test_rotating_keeps_the_old_secret_for_the_chosen_time(world):
    secret = secret_in(world.visit("member").post(f"keys/{world.key}/rotate", grace_period=24))
    key = Key.objects.get(secret_hash=digest(secret))
    assert (key, key.previous_expires_at - key.rotated_at) == (world.key, timedelta(days=1))


def test_a_confirmation_says_what_else_will_end(world):
    make_key()
    text = world.visit("org_admin").get("teams/nlp/disable").text
    assert all(words in text for words in ("1 project.", "2 keys at once", "4 roles"))


def test_a_name_is_only_ever_text(world):
    keys.edit_key(OPERATOR, world.key, name="<i>'\"")
    operator = world.visit()
    operator.post(f"new/budget?kind=key&name={world.key}", period="day", max_cost=1)
    for path in (
        "",
        "keys",
        f"keys/{world.key}",
        f"keys/{world.key}/revoke",
        "audit",
        "budgets",
        "people/member",
    ):
        text = operator.get(path).text
        assert "&lt;i&gt;&#x27;&quot;" in text and "<i>" not in text, path


def test_a_team_may_be_named_in_any_language(world):
    admin, name = world.visit("org_admin"), "Équipe R+D"
    address = admin.post("new/team", org="north", name=name)["Location"]
    text = admin.client.get(address).text
    assert f'href="{address}" aria-current="page"' in text
    usage_address = html.unescape(re.search(r'href="([^"]+)">See usage', text)[1])
    assert admin.client.get(usage_address).context["form"].narrowed == {"team": name}
    admin.client.post(
        re.search(r'href="([^"]+)">New key', text)[1], {"csrf_token": admin.csrf_token, "tags": "a b, c"}
    )
    assert Key.objects.get(team__name=name).tags == ["a b", "c"]


def test_an_objects_history_shows_its_own_changes_alone(world):
    other, _ = make_key()
    keys.edit_key(OPERATOR, world.key, name="renamed")
    text = world.visit("team_viewer").get(f"keys/{world.key}/history").text
    assert "<del>notebook</del> <ins>renamed</ins>" in text
    assert other.id not in text


def test_a_persons_history_follows_them_through_a_rename_and_does_not_pass_with_the_name(world):
    def actions(name):
        return [entry.action for entry in world.visit().get(f"people/{name}/history").context["listing"]]

    people.rename_user(OPERATOR, world.colleague, "moved")
    people.rename_user(OPERATOR, world.member, "colleague")
    assert actions("moved") == ["user.renamed", "user.role_granted", "user.created"]
    assert actions("colleague") == ["user.renamed", "token.created"]


def test_a_budget_on_a_renamed_model_is_edited_raised_and_removed_as_the_same_one(world, configure):
    budget = services.set_budget(OPERATOR, kind="team", name="nlp", model="coder", period="day", max_cost=1)
    renamed = model("http://gpu.example", name="writer").replace("{", '{\naliases = ["coder"]', 1)
    apply(configure(*SETTINGS[:2], renamed))
    operator, path = world.visit(), f"budgets/{budget.pk}"
    until = f"{timezone.now() + timedelta(days=1):%Y-%m-%d}"
    assert operator.post(f"{path}/edit", max_cost=2, period="day").status_code == 303
    assert operator.post(f"{path}/increase", amount=1, last_day=until).status_code == 303
    on_models = Budget.objects.exclude(model="")
    assert list(on_models.values_list("pk", "model", "max_cost")) == [(budget.pk, "writer", 2 * 10**9)]
    assert operator.post(f"{path}/remove").status_code == 303 and not on_models.exists()
