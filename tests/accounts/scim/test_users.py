import pytest

from accounts.changes import Change, changed
from accounts.models import AuditEntry, Team, User
from accounts.services import people
from accounts.services.roles import grant_role
from accounts.services.tokens import create_token, find_token
from tests.accounts.scim.people import person, roles_of
from tests.accounts.scim.provider import ENTERPRISE, USER, op, refusal
from tests.support.access import caller_for
from tests.support.accounts import OPERATOR, make_key


def key_of(name):
    """Gives a function that tells whether the new key works."""
    _, secret = make_key(owner=person(name))
    return lambda: caller_for(secret) is not None


def make_admin_of_chem(name):
    grant_role(OPERATOR, person(name), "team_admin", Team.objects.get(name="chem"))


def test_a_user_comes_back_as_entra_id_sent_them(idp):
    attributes = {
        "userName": "Ada@corp.local",
        "externalId": "0a21f0f2",
        "active": True,
        "emails": [{"primary": True, "type": "work", "value": "Ada@corp.local"}],
        "name": {"familyName": "Lovelace", "givenName": "Ada"},
        ENTERPRISE: {"department": "Génie", "manager": {"value": "m1"}},
    }
    unkept = {"meta": {"resourceType": "User"}, "roles": [], "title": None, "urn:example:custom": {"a": 1}}

    created = idp.send("POST", "Users", {"schemas": [USER, ENTERPRISE], **attributes, **unkept})

    body = created.json()
    assert created.status_code == 201
    assert body == {"schemas": [USER, ENTERPRISE], "id": body["id"], "meta": body["meta"], **attributes}
    assert created["Location"] == f"https://llm.example/scim/v2/Users/{body['id']}"
    assert idp.get(f"Users/{body['id']}").json() == body
    assert person("ada@corp.local").is_active


def test_okta_replaces_a_user_with_what_it_read(idp):
    ada = idp.user("ada", title="Dr", groups=[], password="made-up")
    idp.group("Lab NLP", ada)
    read = idp.get(f"Users/{ada}").json()
    del read["title"]

    replaced = idp.send("PUT", f"Users/{ada}", read | {"displayName": "Ada L"}).json()

    assert replaced["displayName"] == "Ada L"
    assert "title" not in replaced
    assert [group["display"] for group in replaced["groups"]] == ["Lab NLP"]


WORK = {"type": "work", "value": "ada@north.example"}
MANAGED = {"manager": {"value": "m2"}}


@pytest.mark.parametrize(
    ("operation", "attribute", "expected"),
    [
        (op("Replace", "displayName", "Ada"), "displayName", "Ada"),
        (op("Add", "externalId", "x1"), "externalId", "x1"),
        (op("Remove", "title"), "title", None),
        (op("Remove", "title", "Dr"), "title", None),
        (op("Add", "title", None), "title", None),
        (op("replace", value={"name": {"givenName": "A"}}), "name", {"familyName": "L", "givenName": "A"}),
        (op("replace", value={"name.familyName": "K"}), "name", {"familyName": "K"}),
        (
            op("Replace", 'emails[type eq "work"].value', "a@b.local"),
            "emails",
            [WORK | {"value": "a@b.local"}],
        ),
        (
            op("Add", 'phoneNumbers[type eq "fax"].value', "5"),
            "phoneNumbers",
            [{"type": "fax", "value": "5"}],
        ),
        (op("Add", 'roles[primary eq "True"].value', "r"), "roles", [{"primary": True, "value": "r"}]),
        (op("Remove", 'emails[type eq "work"]'), "emails", None),
        (op("Replace", f"{ENTERPRISE}:department", "NLP"), ENTERPRISE, {"department": "NLP"}),
        (op("Add", f"{ENTERPRISE}:manager", "m2"), ENTERPRISE, MANAGED),
        (op("Add", "manager", [{"$ref": "https://idp.example/m2", "value": "m2"}]), ENTERPRISE, MANAGED),
        (op("Replace", f"{ENTERPRISE}:manager", ""), ENTERPRISE, None),
        (op("replace", value={f"{ENTERPRISE}:manager": "m2"}), ENTERPRISE, MANAGED),
        (op("Add", "urn:example:custom:2.0:User:tag", "x"), "title", "Dr"),
    ],
)
def test_patch_takes_the_forms_that_providers_send(idp, operation, attribute, expected):
    ada = idp.user("ada", title="Dr", name={"familyName": "L"}, emails=[WORK])
    assert idp.change(f"Users/{ada}", operation).get(attribute) == expected


@pytest.mark.parametrize(
    "operation",
    [
        op("replace", "active", False),
        op("Replace", "active", "false"),
        op("Replace", "active", "False"),
        op("REPLACE", value={"active": "False"}),
        op("replace", value={"active": False}),
    ],
)
def test_deactivation_stops_keys_tokens_and_sessions(idp, operation):
    ada = idp.user("ada")
    key_works, (_, token) = key_of("ada"), create_token(OPERATOR, person("ada"))
    session_hash = person("ada").get_session_auth_hash()
    assert key_works()

    assert idp.change(f"Users/{ada}", operation)["active"] is False

    assert not key_works()
    assert find_token(token) is None
    assert person("ada").get_session_auth_hash() != session_hash


def test_deactivation_is_announced_and_audited(idp, django_capture_on_commit_callbacks):
    ada, heard = idp.user("ada"), []

    def listen(change, **_):
        heard.append(change)

    changed.connect(listen)
    with django_capture_on_commit_callbacks(execute=True):
        response = idp.patch(f"Users/{ada}", op("replace", "active", False))
    changed.disconnect(listen)

    assert Change("user", str(person("ada").pk)) in heard
    entry = AuditEntry.objects.get(action="user.deactivated")
    assert (entry.surface, entry.target, entry.request_id) == ("scim", "ada", response["X-Request-Id"])


def test_only_an_explicit_true_lets_someone_back_in(idp):
    ada = idp.user("ada")
    key_works = key_of("ada")
    idp.change(f"Users/{ada}", op("replace", "active", False))

    assert idp.send("PUT", f"Users/{ada}", {"userName": "ada"}).json()["active"] is False
    idp.change(f"Users/{ada}", op("remove", "active"))
    assert not key_works()

    idp.change(f"Users/{ada}", op("replace", "active", "True"))
    assert key_works()


def test_a_rename_keeps_the_person_and_frees_the_name_for_a_stranger(idp):
    ada = idp.user("ada")
    before, key_works = person("ada"), key_of("ada")
    make_admin_of_chem("ada")

    idp.change(f"Users/{ada}", op("replace", "userName", "lovelace"))
    idp.user("ada")

    assert person("lovelace") == before != person("ada")
    assert key_works()
    assert (roles_of("lovelace"), roles_of("ada")) == ({("team_admin", "chem", "manual")}, set())


def test_a_hand_made_user_of_the_same_name_is_the_same_person(idp):
    by_hand = people.create_user(OPERATOR, "Ada@Example.org")
    make_admin_of_chem(by_hand.name)

    idp.group("Lab NLP", idp.user("ada@example.org"))

    assert User.objects.get() == by_hand
    assert roles_of(by_hand.name) == {("team_admin", "chem", "manual"), ("member", "nlp", "scim")}


def test_a_rename_never_merges_two_people(idp):
    people.create_user(OPERATOR, "root")
    ada = idp.user("ada")

    assert refusal(idp.patch(f"Users/{ada}", op("replace", "userName", "ROOT"))) == (409, "uniqueness")
    assert idp.get(f"Users/{ada}").json()["userName"] == "ada"


def test_deletion_shuts_the_person_out_and_keeps_their_name_taken(idp):
    ada = idp.user("ada")
    lab, key_works = idp.group("Lab NLP", ada), key_of("ada")

    assert idp.send("DELETE", f"Users/{ada}").status_code == 204

    assert refusal(idp.get(f"Users/{ada}")) == (404, None)
    assert (idp.members(lab), roles_of("ada")) == ([], set())
    assert not key_works()
    assert not person("ada").is_active


@pytest.mark.parametrize("by_renaming", [False, True])
def test_whoever_gets_a_deleted_name_inherits_nothing(idp, by_renaming):
    first = idp.user("ada", externalId="ada")
    deleted, key_works = person("ada"), key_of("ada")
    make_admin_of_chem("ada")
    idp.send("DELETE", f"Users/{first}")

    second = idp.user("other" if by_renaming else "ada", externalId="ada")
    idp.change(f"Users/{second}", op("replace", "userName", "ada"))

    deleted.refresh_from_db()
    assert (deleted.name, deleted.is_active) == (f"ada+deleted-{deleted.pk}", False)
    assert person("ada").is_active
    assert (roles_of("ada"), person("ada").keys.count(), key_works()) == (set(), 0, False)


def test_nothing_that_is_pushed_undoes_an_admins_disabling(idp):
    people.disable_user(OPERATOR, people.create_user(OPERATOR, "ada"))

    ada = idp.user("ada", active=True)
    idp.group("Lab NLP", ada)
    idp.change(f"Users/{ada}", op("replace", "active", False))
    idp.change(f"Users/{ada}", op("replace", "active", True))
    assert (person("ada").is_active, roles_of("ada")) == (False, set())

    idp.send("DELETE", f"Users/{ada}")
    idp.user("ada", active=True)
    assert not person("ada").is_active


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"userName": "ADA"}, (409, "uniqueness")),
        ({"displayName": "No name"}, (400, "invalidValue")),
        ({"userName": ""}, (400, "invalidValue")),
        ({"userName": "a/b"}, (400, "invalidValue")),
        ({"userName": "a" * 129}, (400, "invalidValue")),
        ({"userName": "bob", "active": "perhaps"}, (400, "invalidValue")),
        ({"userName": "a\0b"}, (400, "invalidValue")),
        ({"userName": "bob", "externalId": ["x"]}, (400, "invalidValue")),
        ({"userName": "bob", "externalId": "x" * 40_000}, (413, None)),
    ],
)
def test_a_refused_user_leaves_nothing_behind(idp, body, expected):
    idp.user("ada")
    assert refusal(idp.send("POST", "Users", {"schemas": [USER], **body})) == expected
    assert User.objects.count() == idp.get("Users").json()["totalResults"] == 1
