"""Names as directories hold them, by every way in."""

import html
import unicodedata
from urllib.parse import quote

import orjson
import pytest
from django.core.exceptions import ValidationError
from django.core.management import CommandError, call_command
from django.db import IntegrityError, connection

from accounts.identity.models import Identity
from accounts.models import User
from accounts.services import people
from llmflow.core import config
from tests.accounts.identity.test_proof import NO_PROOF, admin_by_hand, push, verified
from tests.accounts.identity.test_reused_names import browser, call, idp  # noqa: F401
from tests.accounts.identity.test_sso import ROLES, block, reason
from tests.accounts.scim.people import person
from tests.accounts.scim.provider import op, refusal, scim_block
from tests.support.accounts import OPERATOR
from tests.support.invitations import bring_in, outcomes_of
from tests.support.oidc import provider  # noqa: F401

# ruff: noqa: F811, RUF001 - the imported fixtures are used as parameters, and look-alikes are the subject.

NAMES = [
    "o'neil@example.org",
    "zoë.núñez@example.org",
    "émile",
    "a_example.org#EXT#@t.example",
    "NORTH\\kay",
    "अनिल.शर्मा@उदाहरण.example",
    "علی\N{ZERO WIDTH NON-JOINER}رضا",
    "οδυσσευς",
    "김민준",
    "山田\N{IDEOGRAPHIC SPACE}太郎",
    "Nguyễn Văn An",
    "auth0|17",
    "=a&b?c%2F;{d}$^~!*,(e):`",
]
# What is stored, and another name that folds to the same without being the same.
LOOK_ALIKES = [
    ("strasse@north.example", "straße@north.example"),
    ("straße@north.example", "strasse@north.example"),
    ("kay@north.example", "\N{KELVIN SIGN}ay@north.example"),
    ("kay@north.example", "ｋay@north.example"),
    ("kay@north.example", "k\N{ZERO WIDTH JOINER}ay@north.example"),
    ("fiona@north.example", "ﬁona@north.example"),
    ("ipek@north.example", "İpek@north.example"),
    ("o'neil@north.example", "o’neil@north.example"),
]


def respelt(name):
    return unicodedata.normalize("NFD", name.upper())


def path_of(name):
    return f"/admin/users/{quote(name, safe='')}"


@pytest.mark.parametrize("name", NAMES)
def test_one_name_is_one_person_to_scim_sign_in_tokens_the_api_and_the_console(
    idp, browser, call, master, name
):
    other, scim_id = respelt(name), idp.user(name)
    assert refusal(push(idp, other)) == (409, "uniqueness")
    found = idp.get("Users", filter=f"userName eq {orjson.dumps(other).decode()}").json()["Resources"]
    assert [(user["id"], user["userName"]) for user in found] == [(scim_id, name)]

    assert call(preferred_username=other).user_id == person(name).pk
    browser.sign_in(preferred_username=other)
    assert browser.who["user"] == name

    assert master.post("/admin/users", {"name": other}).status_code == 409
    assert master.put(f"{path_of(other)}/roles", {"role": "member", "team": "chem"}).status_code == 200
    assert master.post("/admin/keys", {"team": "chem", "owner": other}).json()["owner"] == name

    page = browser.get(f"/console/people/{quote(other, safe='')}")
    assert html.escape(name) in page.text


@pytest.mark.parametrize("name", ["o'neil@example.org", "अनिल", "Ada King"])
def test_a_newcomer_is_called_what_their_token_says(call, name):
    assert User.objects.get(pk=call(preferred_username=name).user_id).name == name


@pytest.mark.parametrize(
    "name",
    [
        *("..", "a/b", "Ada <ada@north.example>", " ada", "a\tb", "a\nb", "a\0b", "é" * 129, "Master Key"),
        *("a\N{RIGHT-TO-LEFT OVERRIDE}b", "a\N{ZERO WIDTH SPACE}b", "\N{HANGUL FILLER}", "a\ud83d", "ﷺ" * 20),
    ],
    ids=ascii,
)
def test_what_cannot_be_seen_or_stand_in_a_path_is_no_name(db, name):
    with pytest.raises(ValidationError) as refused:
        people.create_user(OPERATOR, name)
    assert list(refused.value.message_dict) == ["name"]


def test_the_database_itself_keeps_one_name_to_one_person(db):
    User.objects.bulk_create([User(name="Straße")])
    with pytest.raises(IntegrityError):
        User.objects.create(name="STRASSE")


def test_a_rename_moves_the_name_in_every_spelling(idp):
    emile = idp.user("émile")
    idp.change(f"Users/{emile}", op("replace", "userName", "zoë"))
    assert [User.objects.named(name).exists() for name in ("ÉMILE", "ZOË")] == [False, True]
    idp.change(f"Users/{emile}", op("replace", "userName", "Zoe"))
    assert [User.objects.named(name).exists() for name in ("ZOË", "ZOE")] == [False, True]


def test_someone_whom_a_replica_of_the_last_release_adds_is_found(db):
    with connection.cursor() as cursor:
        cursor.execute(
            "INSERT INTO accounts_user (name, password, created_at) VALUES ('Ada', '!', '2026-01-01')"
        )
    assert person("ADA").name == "Ada"


def test_an_address_beyond_ascii_is_proof_like_any_other(browser):
    admin_by_hand(address := "zoë.núñez@example.org")
    browser.sign_in(preferred_username="zoe", groups=None, **verified(respelt(address)))
    assert browser.who["user"] == address


@pytest.mark.parametrize(("stored", "other"), LOOK_ALIKES, ids=ascii)
@pytest.mark.parametrize("made_by", ["hand", "scim"])
def test_a_look_alike_opens_no_account(idp, browser, configure, provider, stored, other, made_by):
    admin_by_hand(stored) if made_by == "hand" else idp.user(stored)
    assert refusal(push(idp, other)) == (409, "uniqueness")
    configure(block(provider, f"assigns_names = true\n{ROLES}"))
    for address in ({}, verified(other)):
        assert NO_PROOF in reason(browser.sign_in(preferred_username=other, **address))
    assert not Identity.objects.exists()


@pytest.mark.parametrize(("meant", "chosen"), [*LOOK_ALIKES[:3], ("prof", "ｐrof")], ids=ascii)
def test_whoever_chose_a_look_alike_gets_no_role_that_is_meant_for_another(
    browser, cast, master, meant, chosen
):
    browser.sign_in(preferred_username=chosen, **verified(chosen))
    given = master.put(f"{path_of(meant)}/roles", {"role": "proxy_admin"})
    assert given.status_code == 409
    assert f"is spelt {chosen} here" in given.json()["error"]["message"]
    assert outcomes_of(bring_in(meant, cast.nlp, create=True)) == ["invited" if "@" in meant else "left_out"]
    assert not person(chosen).bindings.exists()


@pytest.mark.parametrize(("stored", "other"), LOOK_ALIKES, ids=ascii)
def test_a_directory_that_looks_for_a_newcomer_is_not_given_a_look_alike_to_overwrite(idp, stored, other):
    idp.user(stored)
    assert idp.get("Users", filter=f'userName eq "{other}"').json()["totalResults"] == 0


def test_nobody_is_let_into_the_account_of_a_look_alike(master, browser):
    people.create_user(OPERATOR, "weiß")
    subject = {"issuer": config.current().sso.issuer, "subject": "7"}
    assert master.put("/admin/users/weiss/identities", subject).status_code == 409
    assert master.post("/admin/users/weiss/tokens", {}).status_code == 409
    with pytest.raises(CommandError, match="is spelt weiß"):
        call_command("login_link", "weiss")


def test_two_look_alikes_in_one_list_are_not_taken_for_one_newcomer(cast):
    assert outcomes_of(bring_in("weiß, weiss", cast.nlp, create=True)) == ["created", "left_out"]


def test_a_look_alike_does_not_restore_a_disabled_person(master):
    people.disable_user(OPERATOR, people.create_user(OPERATOR, "weiß"))
    assert "spelt weiß" in master.post("/admin/users", {"name": "weiss"}).json()["error"]["message"]
    assert person("weiß").disabled


def test_groups_that_were_two_stay_two_and_share_no_role(idp, configure, tmp_path):
    configure(scim_block(tmp_path, 'group "Masse" { team = "nlp" }'))
    idp.group("Masse", idp.user("ada")), idp.group("Maße", idp.user("bob"))
    assert [person(name).bindings.exists() for name in ("ada", "bob")] == [True, False]
