import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from accounts.models import AuditEntry
from tests.accounts.scim.people import roles_of
from tests.accounts.scim.provider import GROUP, listed, op, refusal


@pytest.fixture
def trio(idp):
    return [idp.user(name) for name in ("ada", "bob", "cyd")]


@pytest.mark.parametrize(
    ("operation", "left"),
    [
        (lambda a, b, c: op("Add", "members", [{"$ref": None, "value": c}]), "abc"),
        (lambda a, b, c: op("add", "members", [{"value": c, "display": "cyd"}, {"value": c}]), "abc"),
        (lambda a, b, c: op("add", value={"members": listed(c)}), "abc"),
        (lambda a, b, c: op("add", f"{GROUP}:Members", {"Value": c}), "abc"),
        (lambda a, b, c: op("remove", f'members[value eq "{a}"]'), "b"),
        (lambda a, b, c: op("remove", f'members[value eq "{a}" or value eq "{b}"]'), ""),
        (lambda a, b, c: op("remove", f'members[value ne "{a}"]'), "a"),
        (lambda a, b, c: op("remove", 'members[type eq "Group"]'), "ab"),
        (lambda a, b, c: op("Remove", "members", listed(a)), "b"),
        (lambda a, b, c: op("Remove", "members", listed(c, "unknown")), "ab"),
        (lambda a, b, c: op("remove", "members", []), "ab"),
        (lambda a, b, c: op("remove", "members"), ""),
        (lambda a, b, c: op("replace", "members", listed(b, c)), "bc"),
        (lambda a, b, c: op("replace", "members", []), ""),
    ],
)
def test_member_operations_do_what_they_say_and_may_be_repeated(idp, trio, operation, left):
    lab = idp.group("Lab", *trio[:2])
    expected = [trio["abc".index(letter)] for letter in left]

    once = idp.change(f"Groups/{lab}", operation(*trio))

    assert idp.members(lab) == expected
    assert idp.change(f"Groups/{lab}", operation(*trio)) == once


def test_okta_renames_a_group_by_sending_its_id_back(idp, trio):
    lab = idp.group("Lab", *trio)
    renamed = idp.change(f"Groups/{lab}", op("replace", value={"id": lab, "displayName": "Équipe"}))
    assert (renamed["displayName"], idp.members(lab)) == ("Équipe", trio)
    assert refusal(idp.send("POST", "Groups", {"displayName": "ÉQUIPE"})) == (409, "uniqueness")


def test_put_replaces_the_members(idp, trio):
    lab = idp.group("Lab", trio[0])
    replaced = idp.send("PUT", f"Groups/{lab}", {"displayName": "Lab", "members": listed(*trio[1:])})
    assert [member["value"] for member in replaced.json()["members"]] == trio[1:]
    assert replaced["ETag"] == idp.get(f"Groups/{lab}")["ETag"]


@pytest.mark.parametrize("form", ["put", "replace", "add and remove"])
def test_a_deleted_member_who_is_still_listed_does_not_keep_a_leaver_in(idp, trio, form):
    staying, _, deleted = trio
    lab = idp.group("Lab NLP", *trio)
    idp.send("DELETE", f"Users/{deleted}")
    if form == "put":
        idp.send("PUT", f"Groups/{lab}", {"displayName": "Lab NLP", "members": listed(staying, deleted)})
    elif form == "replace":
        idp.change(f"Groups/{lab}", op("replace", "members", listed(staying, deleted)))
    else:
        idp.change(
            f"Groups/{lab}", op("add", "members", listed(deleted)), op("remove", "members", listed(trio[1]))
        )
    assert (idp.members(lab), roles_of("bob")) == ([staying], set())


@pytest.mark.parametrize(
    ("last", "scim_type"),
    [
        (op("add", "members", listed("unknown")), "invalidValue"),
        (op("add", "members", ["bare"]), "invalidValue"),
        (op("remove", "members", [{"display": "ada"}]), "invalidValue"),
        (op("replace", "members"), "invalidValue"),
        (op("remove", 'members[display eq "ada"]'), "invalidFilter"),
        (op("replace", 'members[value eq "x"].value', "y"), "mutability"),
        (op("remove", "displayName"), "mutability"),
        (op("remove", "members["), "invalidPath"),
        (op("remove"), "noTarget"),
        (op("move", "members"), "invalidSyntax"),
    ],
)
def test_one_bad_operation_undoes_the_whole_patch(idp, trio, last, scim_type):
    lab = idp.group("Lab", trio[0])
    before, audited = idp.get(f"Groups/{lab}").json(), AuditEntry.objects.count()
    first = [op("replace", "displayName", "Lab NLP"), op("add", "members", listed(trio[1]))]

    assert refusal(idp.patch(f"Groups/{lab}", *first, last)) == (400, scim_type)

    assert (idp.get(f"Groups/{lab}").json(), AuditEntry.objects.count()) == (before, audited)


def test_patch_answers_with_the_group_only_when_attributes_are_asked_for(idp, trio):
    lab, add = idp.group("Lab"), op("add", "members", listed(trio[0]))
    assert idp.patch(f"Groups/{lab}", add).status_code == 204
    assert len(idp.patch(f"Groups/{lab}?attributes=members", add).json()["members"]) == 1


def test_members_that_are_not_asked_for_are_not_read(idp, trio):
    idp.group("Lab", *trio)
    with CaptureQueriesContext(connection) as queries:
        found = idp.get("Groups", filter='displayName eq "lab"', excludedAttributes="members").json()
    assert found["totalResults"] == 1
    assert not [query for query in queries if "scim_membership" in query["sql"]]


def test_a_page_of_groups_is_bounded_by_its_members(idp, trio, monkeypatch):
    monkeypatch.setattr("accounts.scim.views.MAX_MEMBERS_PER_PAGE", 5)
    for name in "xyz":
        idp.group(name, *trio)
    page = idp.get("Groups").json()
    assert (page["itemsPerPage"], page["totalResults"]) == (2, 3)
