import logging

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from accounts.models import AuditEntry
from accounts.scim.models import Resource
from tests.accounts.scim.provider import (
    ENTERPRISE,
    GROUP,
    TOKEN,
    USER,
    Provider,
    listed,
    op,
    refusal,
    scim_block,
)
from tests.support.configuration import MASTER_KEY


@pytest.mark.parametrize("path", ["Users", "Schemas", "nothing"])
def test_without_a_scim_block_there_are_no_routes(configure, path):
    configure()
    assert refusal(Provider().get(path)) == (404, None)


@pytest.mark.parametrize("token", ["", "wrong", TOKEN[:-1], MASTER_KEY])
def test_only_the_scim_token_is_admitted(idp, token):
    for path in ("Users", "Groups", "", "ServiceProviderConfig", "Schemas", "ResourceTypes", "nothing"):
        response = Provider(token).get(path)
        assert refusal(response) == (401, None)
        assert response["WWW-Authenticate"] == "Bearer"


def test_wrong_tokens_count_in_the_limit_on_failures(idp, configure, tmp_path):
    configure("auth_failures_per_minute = 2", scim_block(tmp_path))
    assert [Provider(f"wrong-{n}").get("Users").status_code for n in range(3)] == [401, 401, 429]
    assert int(Provider("wrong").get("Users")["Retry-After"]) > 0
    assert idp.get("Users").status_code == 200


def test_only_the_admin_networks_may_call(idp, configure, tmp_path):
    configure('routes {\nadmin {\nallow = ["192.0.2.0/24"]\n}\n}', scim_block(tmp_path))
    assert refusal(idp.get("Users")) == refusal(idp.client.get("/scim/v2")) == (403, None)


@pytest.mark.parametrize("path", ["/scim/v2", "/scim/v2/", "/scim/v2/Users/", "/scim/v2//Users"])
def test_the_base_url_may_be_given_with_or_without_its_slash(idp, path):
    idp.user("ada")
    assert idp.client.get(path).json()["totalResults"] == 1


@pytest.mark.parametrize(
    ("method", "path", "body", "expected"),
    [
        ("GET", "Nothing/here", b"", (404, None)),
        ("GET", "Users/%00%0A", b"", (404, None)),
        ("GET", "Schemas/urn:nothing", b"", (404, None)),
        ("GET", "ResourceTypes/Device", b"", (404, None)),
        ("GET", "Users?count=many", b"", (400, "invalidValue")),
        ("GET", "Users?" + "a=1&" * 1001, b"", (400, "invalidSyntax")),
        ("GET", "Schemas?filter=id+pr", b"", (403, None)),
        ("DELETE", "Users", b"", (405, None)),
        ("POST", "Bulk", b"{}", (501, None)),
        ("POST", "Users", b"", (400, "invalidSyntax")),
        ("POST", "Users", b"[]", (400, "invalidSyntax")),
        ("POST", "Users", b'{"userName": "\xff"}', (400, "invalidSyntax")),
        ("POST", "Users", b'{"name":' + b"[" * 500 + b"]" * 500 + b"}", (400, "invalidSyntax")),
        ("POST", "Groups", b" " * 2_200_000, (413, None)),
        ("POST", "Groups", b" " * 3_000_000, (413, None)),
    ],
    ids=lambda value: str(value[:24]),
)
def test_every_refusal_is_a_scim_error(idp, method, path, body, expected):
    assert refusal(idp.send(method, path, body)) == expected


def test_a_group_is_not_found_among_the_users(idp):
    assert refusal(idp.send("DELETE", f"Users/{idp.group('Lab')}")) == (404, None)


def test_pages_cover_everyone_once_and_numbers_are_clamped(idp, monkeypatch):
    monkeypatch.setattr("accounts.scim.query.MAX_PAGE_SIZE", 3)
    everyone = [idp.user(f"user{number}") for number in range(5)]

    def page(**parameters):
        found = idp.get("Users", **parameters).json()
        assert (found["totalResults"], found["itemsPerPage"]) == (5, len(found["Resources"]))
        return [user["id"] for user in found["Resources"]]

    assert page(startIndex=0, count=1000) + page(startIndex=4) == everyone
    assert page(count=0) == page(count=-1) == page(startIndex=10**30) == []
    searched = idp.send("POST", "Users/.search", {"startIndex": 2, "count": 1, "attributes": ["id"]})
    assert searched.json()["Resources"] == [{"schemas": [USER], "id": everyone[1]}]


def test_attributes_are_selected_down_to_sub_attributes(idp):
    emails, extension = [{"type": "work", "value": "a@x.example"}], {"department": "NLP", "division": "CS"}
    ada = idp.user("ada", emails=emails, **{ENTERPRISE: extension})

    assert idp.get(f"Users/{ada}", attributes=f"EMAILS.value,{ENTERPRISE}:division").json() == {
        "schemas": [USER, ENTERPRISE],
        "id": ada,
        "emails": [{"value": "a@x.example"}],
        ENTERPRISE: {"division": "CS"},
    }
    assert idp.get(
        f"Users/{ada}", excludedAttributes=f"id,meta,{USER}:active,emails.value,{ENTERPRISE}"
    ).json() == {
        "schemas": [USER],
        "id": ada,
        "userName": "ada",
        "emails": [{"type": "work"}],
    }


def test_a_stale_version_cannot_overwrite_a_newer_one(idp):
    path = f"Users/{idp.user('ada')}"
    first = idp.get(path)["ETag"]
    assert idp.send("GET", path, if_none_match=first).status_code == 304

    changed = idp.patch(path, op("add", "title", "Dr"), if_match=first)
    assert first != changed["ETag"] == changed.json()["meta"]["version"]

    assert refusal(idp.patch(path, op("add", "title", "Prof"), if_match=first)) == (412, None)
    assert refusal(idp.send("PUT", path, {"userName": "ada"}, if_match=first)) == (412, None)
    assert refusal(idp.send("DELETE", path, if_match=first)) == (412, None)
    assert idp.send("GET", path, if_none_match=first).json()["title"] == "Dr"


def test_a_membership_changes_the_version_of_both_sides(idp):
    ada, lab = idp.user("ada"), idp.group("Lab")
    user, group = idp.get(f"Users/{ada}")["ETag"], idp.get(f"Groups/{lab}")["ETag"]

    joined = idp.patch(f"Groups/{lab}", op("add", "members", listed(ada)))["ETag"]
    assert joined != group
    assert idp.get(f"Users/{ada}")["ETag"] != user

    idp.send("DELETE", f"Users/{ada}")
    assert idp.get(f"Groups/{lab}")["ETag"] != joined


def test_no_password_token_or_body_is_logged_or_stored(idp, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    secret = "correct horse"
    ada = idp.user("ada", password=secret)
    shown = idp.change(
        f"Users/{ada}", op("replace", "password", secret), op("add", value={"password": secret})
    )

    def fail(resource):
        raise RuntimeError(resource.document)

    monkeypatch.setattr("accounts.scim.search_terms.index", fail)
    assert refusal(idp.patch(f"Users/{ada}", op("add", "title", secret))) == (500, None)

    assert "RuntimeError" in caplog.text
    kept = str([caplog.text, shown, *Resource.objects.values(), *AuditEntry.objects.values()])
    assert secret not in kept
    assert TOKEN not in kept


PATHS = st.sampled_from(
    [
        *("userName", "displayName", "active", "name", "name.givenName", "emails", "value", "primary", "id"),
        *("members", "members.value", "meta", "schemas", "groups", "manager", "x509Certificates", "", "["),
        *('emails[type eq "work"]', "emails[value pr].type", "members[value pr]", "name[givenName pr]"),
        *(USER, GROUP, ENTERPRISE, f"{ENTERPRISE}:manager.value", "profileUrl"),
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(PATHS, inner, max_size=3),
    max_leaves=5,
)
OPERATIONS = st.fixed_dictionaries(
    {"op": st.sampled_from(["add", "remove", "replace"]), "path": PATHS}, optional={"value": VALUES}
)


def test_no_body_makes_the_gateway_fail(idp):
    paths = [
        f"Users/{idp.user('ada', emails=[{'type': 'work', 'value': 'a'}])}",
        f"Groups/{idp.group('Lab')}",
    ]

    @settings(max_examples=150, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(paths), OPERATIONS, st.dictionaries(PATHS, VALUES, max_size=2))
    def check(path, operation, attributes):
        assert idp.patch(path, operation).status_code < 500
        assert idp.send("PUT", path, {"userName": "ada", "displayName": "Lab"} | attributes).status_code < 500

    check()
