import pytest
from django.db import connection
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.recorder import MigrationRecorder

from llmflow.core.db.migrations import NOTED_LATE, missing_migrations, note_unnoted_migrations
from tests.support.databases import command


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
