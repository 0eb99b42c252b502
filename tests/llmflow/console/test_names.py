"""Names in any script, in the console's searches and the API's filters."""

import html
import unicodedata

import pytest

from accounts.identity import session_store
from accounts.models import Key, Team
from accounts.services import people, roles
from tests.accounts.identity.test_sso import Browser
from tests.support.accounts import OPERATOR, make_key


@pytest.fixture
def admin(cast):
    (browser := Browser(None)).post(f"/console/link/{session_store.create_login_link(OPERATOR)}")
    return browser


def member_with_a_key(cast, name):
    roles.grant_role(OPERATOR, user := people.create_user(OPERATOR, name), "member", cast.nlp)
    make_key(owner=user)


@pytest.mark.parametrize(
    ("name", "word"),
    [("Émile.Zoë", "ZOE\u0308"), ("E\u0301mile", "émi"), ("ΟΔΥΣΣΕΥΣ", "σευς"), ("(é)\\ü", "É)\\Ü")],
)
def test_a_search_finds_a_name_in_any_case_and_encoding(cast, admin, name, word):
    member_with_a_key(cast, name), member_with_a_key(cast, "çağla")
    for page in ("people", "keys", "teams/nlp/people", "audit"):
        text = html.unescape(admin.get(f"/console/{page}", {"q": word}).text)
        assert (name in text, "çağla" in text) == (True, False), page


def test_the_apis_filters_find_a_name_in_any_spelling(cast, master):
    member_with_a_key(cast, "émile"), make_key()
    other = unicodedata.normalize("NFD", "ÉMILE")
    keys = master.get("/admin/keys", {"owner": other}).json()["data"]
    entries = master.get("/admin/audit", {"target": other, "action": "user.created"}).json()["data"]
    assert ([key["owner"] for key in keys], [entry["target"] for entry in entries]) == (["émile"], ["émile"])
    assert master.get("/admin/keys", {"owner": "nobody"}).json()["data"] == []


def test_a_key_does_not_go_to_a_look_alike_of_the_name_that_was_typed(cast, master, admin):
    roles.grant_role(OPERATOR, people.create_user(OPERATOR, "weiß"), "member", cast.nlp)
    # Without a list of its own, the form would ask a running gateway for the models.
    Team.objects.filter(name="nlp").update(allowed_models=["chat"])
    assert master.post("/admin/keys", {"team": "nlp", "owner": "weiss"}).status_code == 409
    form = {"name": "k", "belongs_to": "other", "owner": "weiss", "csrf_token": admin.who["csrf_token"]}
    assert (
        "is spelt weiß here"
        in admin.post("/console/new/key?team=nlp", form | {"team": "nlp"}, "multipart").text
    )
    assert not Key.objects.exists()


def test_a_team_may_be_named_in_a_script_with_marks_but_has_no_twin(master, admin):
    def create(name):
        return master.post("/admin/teams", {"org": "north", "name": name})

    assert [create(name).status_code for name in ("हिन्दी", "ภาษาไทย ๑ ที่", "Équipe")] == [201] * 3
    assert "हिन्दी" in admin.get("/console/teams/हिन्दी/people").text
    assert 'Use "Équipe"' in create("E\u0301quipe").json()["error"]["message"]
