import json
import random

import pytest
from scim2_models import ScimFilter

from accounts.scim.schemas import MODELS, POLICY
from tests.accounts.scim.provider import ENTERPRISE, USER, refusal

WORDS = ["ada", "Ada", "adam", "Émile", "émile", 'say "hi"', "50%", "a_a", "da"]


def names(idp, text, path="Users"):
    found = idp.get(path, filter=text).json()
    assert found["totalResults"] == len(found["Resources"])
    return {resource.get("userName") or resource["displayName"] for resource in found["Resources"]}


def test_filters_find_what_entra_id_and_okta_look_for(idp):
    emails = [{"type": "work", "value": "a@x.example"}, {"type": "home", "value": "b@x.example"}]
    ada = idp.user("Ada", externalId="E1", emails=emails, **{ENTERPRISE: {"manager": {"value": "m1"}}})
    bob = idp.user("bob", emails=[{"type": "work", "value": "b@x.example"}], active=False)
    lab = idp.group("Lab", ada)
    idp.group("Empty")

    for path, text, expected in [
        ("Users", 'USERNAME Eq "ADA"', {"Ada"}),
        ("Users", f'{USER}:userName eq "bob"', {"bob"}),
        ("Users", 'externalId eq "E1"', {"Ada"}),
        ("Users", 'externalId eq "e1"', set()),
        ("Users", 'emails[type eq "work"].value eq "B@x.example"', {"bob"}),
        ("Users", f'id eq "{ada}" and manager eq "m1"', {"Ada"}),
        ("Users", 'userName eq "ada" or userName eq "bob" and active eq false', {"Ada", "bob"}),
        ("Users", f'groups.value eq "{lab}"', {"Ada"}),
        ("Users", 'meta.lastModified gt "2001-01-01T00:00:00.000Z"', {"Ada", "bob"}),
        ("Users", 'meta.created lt "2001-01-01T00:00:00Z"', set()),
        ("Groups", 'displayName eq "LAB"', {"Lab"}),
        ("Groups", f'id eq "{lab}" and members[value eq "{ada}"]', {"Lab"}),
        ("Groups", f'id eq "{lab}" and members eq "{bob}"', set()),
        ("Groups", "not (members pr)", {"Empty"}),
        ("", 'userName eq "bob" or members pr', {"bob", "Lab"}),
        ("", 'meta.resourceType eq "Group"', {"Lab", "Empty"}),
    ]:
        assert names(idp, text, path) == expected, text


def random_user(rng):
    emails = [
        {"type": kind, "value": rng.choice(WORDS)} for kind in rng.sample(["work", "home"], rng.randrange(3))
    ]
    attributes = {
        "externalId": rng.choice(WORDS),
        "title": rng.choice(WORDS),
        "name": {"givenName": rng.choice(WORDS)},
        ENTERPRISE: {"department": rng.choice(WORDS)},
    }
    return dict(rng.sample(sorted(attributes.items()), 2)) | {"emails": emails, "active": rng.random() < 0.5}


def random_filter(rng, depth=3, within_emails=False):
    form = rng.randrange(7 if depth else 3)
    if form in (3, 4):
        left, right = (random_filter(rng, depth - 1, within_emails) for _ in "lr")
        return rng.choice(["{} and {}", "{} or {}", "({} or {})"]).format(left, right)
    if form == 5:
        return f"not ({random_filter(rng, depth - 1, within_emails)})"
    if form == 6 and not within_emails:
        return f"emails[{random_filter(rng, depth - 1, True)}]"
    attributes = [
        "userName",
        "externalId",
        "title",
        "name.givenName",
        "emails.value",
        f"{ENTERPRISE}:department",
    ]
    attribute = "value" if within_emails else rng.choice(attributes)
    if form == 0:
        others = ['type eq "work"'] if within_emails else ["active eq true", "emails pr", "title eq null"]
        return rng.choice([f"{attribute} pr", *others])
    return f"{attribute} {rng.choice(['eq', 'ne', 'co', 'sw', 'ew'])} {json.dumps(rng.choice(WORDS))}"


def test_the_database_agrees_with_scim2_models_on_random_filters(idp):
    rng, model = random.Random(5), MODELS["User"]
    for name in ["ada", "adam", "a_a", *(f"user{number}" for number in range(9))]:
        idp.user(name, **random_user(rng))
    with POLICY:
        users = [model.model_validate(user) for user in idp.get("Users").json()["Resources"]]

    sizes = set()
    for _ in range(150):
        text = random_filter(rng)
        expected = {user.user_name for user in users if ScimFilter[model](text).match(user)}
        found = idp.get("Users", filter=text, attributes="userName").json()["Resources"]
        assert {user["userName"] for user in found} == expected, text
        sizes.add(len(expected))
    assert len(sizes) > 8


@pytest.mark.parametrize(
    "text",
    [
        "userName eq",
        'userName eq "ada" and shoeSize eq "9"',
        'emails[shoeSize eq "9"]',
        "active gt true",
        'meta.created gt "yesterday"',
        'meta.created gt "0001-01-01T00:00:00+14:00"',
        'meta.created co "2001-01-01T00:00:00Z"',
        r'title eq "\u0000"',
        r'title eq "\ud800"',
        pytest.param(f'title eq "{"x" * 600}"', id="long value"),
        pytest.param("not (" * 9 + "title pr" + ")" * 9, id="deep"),
        pytest.param("not (" * 600 + "title pr" + ")" * 600, id="very deep"),
        pytest.param(" or ".join(["title pr"] * 21), id="wide"),
        pytest.param("(" * 3000 + "title pr" + ")" * 3000, id="long"),
    ],
)
def test_a_filter_that_cannot_be_run_whole_is_refused(idp, text):
    assert refusal(idp.get("Users", filter=text)) == (400, "invalidFilter")


def test_the_deepest_and_widest_filters_allowed_can_be_run(idp):
    idp.user("ada", emails=[{"value": "x"}])
    deepest = "emails[" + "not (" * 7 + 'value sw "y"' + ")" * 7 + "]"
    assert names(idp, deepest, "") == {"ada"}
    for test in ('emails[value co "x"]', 'emails[value eq "x"]', 'emails eq "x"', "not (members pr)"):
        assert names(idp, " and ".join([test] * 20), "") == {"ada"}
    assert names(idp, " and ".join(['emails[value eq "x"]'] * 20)) == {"ada"}
