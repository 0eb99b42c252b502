"""What a release stored opens whole with today's code. README.md says how the data was made."""

import pytest

from tests.llmflow.leavers import searching
from tests.releases.installation import (
    HERE,
    Installation,
    PostgresDatabase,
    SqliteDatabase,
    engine_in_thread,
)
from tests.releases.saved import read_json, restore, restore_spool

SAVED = sorted((HERE / "data").glob("*/*"))
assert SAVED
# Between them they have keys, budgets, usage, a SCIM user and an identity.
ERASED = ["zoe@north.example", "postdoc", "lead"]
NEEDLES = ["zoe@north.example", "postdoc", '"lead"', "'lead'", "248289761001"]
TOTALS = "spend?from=2026-09-01&to=2026-11-01&group_by=org,team,project,key,model"


def differences(old, new, where):
    """Every old field must have its old value. A later release may add fields."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name, value in old.items():
            if name in new:
                yield from differences(value, new[name], f"{where}.{name}")
            else:
                yield f"{where}.{name} is gone"
    elif isinstance(old, list) and isinstance(new, list):
        if len(new) != len(old):
            yield f"{where} had {len(old)} rows, and has {len(new)}"
        for number, (old_row, new_row) in enumerate(zip(old, new, strict=False)):
            yield from differences(old_row, new_row, f"{where}[{number}]")
    elif old != new:
        yield f"{where} was {old!r}, and is {new!r}"


def changed_answers(installation, questions):
    found = []
    for question in questions:
        path, old = question["path"], question["answer"]
        new = installation.ask(path, question["headers"])
        if path.startswith("/admin/audit") and "body" in new:
            del new["body"]["data"][len(old["body"]["data"]) :]
        found += differences(old, new, f"{path} ({question['who']})")
    return found


@pytest.mark.parametrize("saved", SAVED, ids=lambda saved: f"{saved.parent.name}-{saved.name}")
@pytest.mark.long
def test_what_a_release_stored_opens_whole_and_stays_in_use(saved, tmp_path, request):
    facts, old_export = read_json(saved / "facts.json"), read_json(saved / "export.json")
    if saved.name == "postgres":
        database = PostgresDatabase(tmp_path, request.getfixturevalue("postgres"))
    else:
        database = SqliteDatabase(tmp_path)
    today = Installation(HERE.parent.parent, tmp_path, facts["now"])

    with engine_in_thread() as engine:
        restore(saved, today, database, engine)
        with today.serving():
            today.wait_for_records(facts["request_ids"])
            assert changed_answers(today, read_json(saved / "listings.json")) == []

        # As after a crash between storing the spool's records and deleting its file.
        restore_spool(saved, tmp_path)
        with today.serving():
            today.wait_for_replay(read_json(saved / "spool-sizes.json"))
            assert changed_answers(today, read_json(saved / "credentials.json")) == []
            assert list(differences(old_export, today.export(), "export")) == []

            assert today.chat(facts["keys"]["exhausted"]).json()["error"]["code"] == "insufficient_quota"
            served = today.chat(facts["keys"]["owned"]).raise_for_status()
            today.wait_for_records([served.headers["x-request-id"]])
            today.admin("POST", "users", name="newcomer")

            totals = today.admin("GET", TOTALS)
            assert searching.found_in(database.dump(), NEEDLES) == set(NEEDLES)
            for name in ERASED:
                today.admin("POST", f"users/{name}/erase")
            assert searching.found_in(database.dump(), NEEDLES) == set()
            assert totals["data"] and today.admin("GET", TOTALS) == totals

    new_head = today.run("audit", "verify", "--head", facts["audit_head"])
    assert int(new_head.partition(":")[0]) > int(facts["audit_head"].partition(":")[0])


@pytest.mark.parametrize(
    "new",
    [{"rows": [{"cost": 2}]}, {"rows": [{}]}, {"rows": []}, {"rows": [{"cost": 1}] * 2}, {"rows": None}],
)
def test_a_changed_lost_or_doubled_value_is_a_difference_and_a_new_field_is_not(new):
    old = {"rows": [{"cost": 1}]}
    assert list(differences(old, new, "report"))
    assert not list(differences(old, {"rows": [{"cost": 1, "price": 2}]}, "report"))
