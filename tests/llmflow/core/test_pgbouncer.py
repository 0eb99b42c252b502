"""The gateway through the real PgBouncer in transaction mode."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psycopg
import pytest
from django.core.management import CommandError
from django.db import connection
from django.db.utils import ConnectionHandler

from accounts import audit
from accounts.models import User
from accounts.services import people
from llmflow.core import config
from llmflow.core.db import settings as db_settings
from llmflow.core.db.connections import using_database
from llmflow.core.db.migrations import MIGRATION_LOCK, migration_lock
from tests.support.accounts import OPERATOR
from tests.support.configuration import model, pool
from tests.support.databases import POSTGRES, command, migrate
from tests.support.gateway import CHAT
from tests.support.pgbouncer import SESSIONS, pgbouncer
from tests.support.serve import manage


@pytest.fixture(scope="module")
def through(postgres):
    with pgbouncer(postgres) as through:
        yield through


@pytest.fixture
def pooled(install, through):
    """A migrated installation whose queries go through PgBouncer."""
    install("postgres", 'budget_refresh = "10ms"')
    migrate()
    url = through(config.current().store.dsn_file.path.read_text())
    with using_database(db_settings.postgres(url)):
        yield url


def test_the_migration_lock_excludes_others_and_is_left_with_no_session(postgres, through, django_db_blocker):
    url = through(direct := postgres.new_database())
    with (
        django_db_blocker.unblock(),
        using_database(db_settings.postgres(url)),
        psycopg.connect(direct) as other,
    ):

        def is_free():
            return other.execute("SELECT pg_try_advisory_xact_lock(%s)", [MIGRATION_LOCK]).fetchone()[0]

        with migration_lock(), migration_lock():
            connection.cursor().execute("SELECT 1")
            assert not is_free()
        assert is_free()


def test_every_transaction_has_its_time_limit_and_no_session_keeps_it(postgres, through, django_db_blocker):
    url, show = through(postgres.new_database()), "SHOW idle_in_transaction_session_timeout"
    ours = ConnectionHandler({"default": {}, "pooled": db_settings.postgres(url)})["pooled"]
    with django_db_blocker.unblock(), psycopg.connect(url, autocommit=True) as other:
        ours.set_autocommit(False)
        for _ in range(SESSIONS):
            assert ours.cursor().execute(show).fetchone() == ("1min",)
            ours.commit()
        assert {other.execute(show).fetchone() for _ in range(SESSIONS)} == {("0",)}
        ours.close()
        ours.close_pool()


def test_rows_are_read_in_pieces_without_a_cursor_on_the_server(pooled, monkeypatch):
    monkeypatch.setattr(audit, "PAGE_ROWS", 2)
    names = [people.create_user(OPERATOR, f"person{number}").name for number in range(5)]
    assert [user.name for user in User.objects.order_by("name").iterator(chunk_size=2)] == names
    assert audit.verify().number == 5


@pytest.mark.long
def test_a_restore_minds_a_replica_and_not_the_idle_sessions(pooled, tmp_path):
    people.create_user(OPERATOR, "ann")
    command("backup", file := tmp_path / "backup.zip")
    people.create_user(OPERATOR, "bob")
    stopped = threading.Event()

    def replica():
        with psycopg.connect(pooled, autocommit=True, prepare_threshold=None) as other:
            while not stopped.wait(0.01):
                other.execute("SELECT 1")

    with ThreadPoolExecutor() as threads:
        running = threads.submit(replica)
        try:
            with pytest.raises(CommandError, match="in use"):
                command("restore", file, "--overwrite")
        finally:
            stopped.set()
        running.result()
    command("restore", file, "--overwrite")
    assert [user.name for user in User.objects.all()] == ["ann"]


@pytest.mark.long
async def test_serve_migrates_answers_records_and_reports(postgres, through, serve, engine, tmp_path):
    (tmp_path / "dsn").write_text(through(postgres.new_database()))
    served = await asyncio.to_thread(serve, POSTGRES, pool(), model(engine.url))
    headers = {"authorization": f"Bearer {served.new_key()}"}
    async with httpx.AsyncClient(base_url=served.url, headers=headers, trust_env=False, timeout=60) as client:
        answers = await asyncio.gather(*(client.post("/v1/chat/completions", json=CHAT) for _ in range(10)))
    assert {answer.status_code for answer in answers} == {200}
    with ThreadPoolExecutor(2) as threads:
        reports = threads.map(lambda _: served.admin("GET", "spend?from=2000-01-01&to=2100-01-01"), range(40))
        assert {report.status_code for report in reports} == {200}
    assert await asyncio.to_thread(served.stop) == 0
    assert [row["requests"] for row in served.export()] == ["10"]
    assert manage("audit", "verify", "-c", served.config_path).returncode == 0
    assert "ERROR" not in served.log.read_text()
