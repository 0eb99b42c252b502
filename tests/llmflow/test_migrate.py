from importlib import import_module

import pytest
from django.apps import apps
from django.db import connection
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.recorder import MigrationRecorder

from budgets.ledger.store import store
from budgets.models import Rollup, TeamRollup
from llmflow.core.db.migrations import NOTED_LATE, missing_migrations, note_unnoted_migrations
from tests.support.databases import command
from tests.support.usage import record


class Killed(BaseException):
    pass


def test_a_migration_whose_note_is_not_written_leaves_no_table(install, vendor, monkeypatch):
    def note(recorder, app, name, usual=MigrationRecorder.record_applied):
        if app == "identity":
            raise Killed
        usual(recorder, app, name)

    install(vendor)
    monkeypatch.setattr(MigrationRecorder, "record_applied", note)
    with pytest.raises(Killed):
        command("migrate", "identity", "0001")
    assert {table.partition("_")[0] for table in connection.introspection.table_names()} == {
        "django",
        "accounts",
    }


@pytest.mark.long
def test_whichever_note_the_first_release_missed_the_next_start_finishes(install, vendor):
    install(vendor)
    for name in NOTED_LATE:
        note_unnoted_migrations()
        MigrationExecutor(connection).migrate([name])
        MigrationRecorder(connection).record_unapplied(*name)
    command("migrate")
    assert missing_migrations() == []


def test_slot_time_that_was_lost_before_the_rollups_summed_it_is_added_to_them(db):
    days = {
        "2026-10-31T23:10": "2026-11-01",
        "2026-10-31T23:20": "2026-11-01",
        "2026-10-02T10:00": "2026-10-02",
    }
    store(
        [record(when, day=day, key=key, reclaimed_slot_ms=70) for when, day in days.items() for key in "ab"]
    )

    def lost():
        tables = (Rollup, TeamRollup)
        return [list(table.objects.order_by("pk").values_list("reclaimed_slot_ms")) for table in tables]

    expected = lost()
    for table in (Rollup, TeamRollup):
        table.objects.update(reclaimed_slot_ms=0)
    migration = import_module("budgets.migrations.0011_pauses_and_moves")
    migration.roll_up_lost_slot_time(apps, connection.schema_editor())
    assert lost() == expected and (280,) in expected[1]
