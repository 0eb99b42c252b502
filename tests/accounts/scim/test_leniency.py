"""An attribute that the gateway does not use blocks no write."""

import pytest

from tests.accounts.scim.people import person
from tests.accounts.scim.provider import ENTERPRISE, USER, op, refusal

HOME, WORK = {"value": "a@home.example"}, {"value": "a@north.example"}
PRIMARY = {"primary": True}
# An attribute, what is sent, and what is stored.
ODD = [
    ("profileUrl", "", None),
    ("profileUrl", "www.example.org/me", None),
    ("photos", [{"value": ""}], None),
    ("photos", [{"value": "data:image/png;base64," + "A" * 50_000}], None),
    ("x509Certificates", [{"value": "a"}], None),
    ("name", "Ada Lovelace", None),
    ("addresses", "1 High Street", None),
    ("title", ["Dr", "Prof"], None),
    ("title", "a\0b \ud83d \\u0000 \U0001f600", "a\ufffdb \ufffd \\u0000 \U0001f600"),
    ("phoneNumbers", [{"value": 5550100}], [{"value": "5550100"}]),
    ("emails", [WORK | PRIMARY, HOME | {"Primary": "True"}], [WORK | PRIMARY, HOME]),
    ("roles", [{"value": str(n)} for n in range(150)], [{"value": str(n)} for n in range(100)]),
    ("externalId", 42, "42"),
    (ENTERPRISE, {"employeeNumber": 7}, {"employeeNumber": "7"}),
    (ENTERPRISE, {"manager": "m1"}, {"manager": {"value": "m1"}}),
    (ENTERPRISE, {"manager": ""}, None),
    (ENTERPRISE, {"department": ["a", "b"]}, None),
    ("urn:example:custom:2.0:User", {"notes": "x" * 50_000}, None),
]


@pytest.mark.parametrize(("attribute", "sent", "stored"), ODD, ids=lambda value: ascii(value)[-30:])
def test_an_odd_attribute_stops_neither_a_new_user_nor_a_deactivation(idp, attribute, sent, stored):
    users = {name: idp.user(name) for name in ("put", "patch")}
    created = idp.user("post", **{attribute: sent})
    body = {"schemas": [USER], "userName": "put", "active": False, attribute: sent}

    answers = [
        idp.get(f"Users/{created}"),
        idp.send("PUT", f"Users/{users['put']}", body),
        idp.patch(f"Users/{users['patch']}", op("replace", attribute, sent), op("replace", "active", False)),
    ]

    assert [(answer.status_code, answer.json().get(attribute)) for answer in answers] == [(200, stored)] * 3
    assert [person(name).is_active for name in users] == [False, False]


def test_only_the_part_that_is_wrong_is_dropped(idp):
    ada = idp.user("ada", Name={"GivenName": ["A"], "familyName": "L"}, emails=["bare", WORK])
    read = idp.get(f"Users/{ada}").json()
    assert (read["name"], read["emails"]) == ({"familyName": "L"}, [WORK])


def test_a_value_that_cannot_be_stored_still_takes_the_old_one_away(idp):
    ada = idp.user("ada", emails=[WORK | {"type": "work"}], profileUrl="https://north.example/ada")
    changed = idp.change(
        f"Users/{ada}",
        op("replace", value={"profileUrl": "", "active": False}),
        op("replace", 'emails[type eq "work"].value', ["a", "b"]),
        op("replace", 'ims[type co "chat"].value', "ada"),
    )
    assert (changed.get("profileUrl"), changed["emails"], changed["active"]) == (
        None,
        [{"type": "work"}],
        False,
    )


@pytest.mark.parametrize(
    "operation",
    [
        op("replace", "active", "perhaps"),
        op("replace", "userName", ["a"]),
        op("replace", USER, {"active": "?"}),
    ],
)
def test_what_access_depends_on_is_never_passed_over(idp, operation):
    assert refusal(idp.patch(f"Users/{idp.user('ada')}", operation)) == (400, "invalidValue")
