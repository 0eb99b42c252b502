"""What `psql` takes is taken, and what `doctor` passes can serve. Against the real PostgreSQL."""

import uuid
from urllib.parse import quote

import psycopg
import pytest
from django.core.management import CommandError
from django.db import connection, transaction

from llmflow.core.config.postgres_dsn import connection_parameters
from llmflow.core.config.secret_checks import secret_problems
from llmflow.core.db import settings as db_settings
from llmflow.core.db.connections import using_database
from llmflow.doctor.dependencies import check_database
from tests.support.databases import POSTGRES, command
from tests.support.serve import manage


@pytest.fixture
def report(configure, tmp_path, django_db_blocker):
    """What `check-config` and `doctor` say of a DSN."""
    config = configure(POSTGRES)

    def report(dsn):
        (tmp_path / "dsn").write_text(dsn)
        problems = [problem.describe(config.path) for problem in secret_problems(config)]
        return "\n".join(problems or map(str, check_database(config)))

    with django_db_blocker.unblock():
        yield report


@pytest.mark.parametrize(
    "dsn",
    [
        "host=127.0.0.1 port={port} user=postgres dbname=postgres",
        "host = '{folder}' port={port} user=postgres password='a b' application_name=llmflow",
        "postgresql://postgres@127.0.0.1:{port}",
        "postgresql://postgres@127.0.0.1:{port}?dbname=postgres",
        "postgresql://postgres@{quoted}:{port}/postgres",
        "postgresql:///postgres?host={folder}&port={port}&user=postgres",
        "postgres://postgres@%2Fabsent:{port},127.0.0.1:{port}/postgres?target_session_attrs=read-write",
        "postgres://postgres@127.0.0.1:{port}/postgres?options=-c%20search_path%3Dpublic&sslmode=prefer",
        "postgres://postgres@127.0.0.1:{port}/postgres?options=-c%20search_path=public",
        "postgres://postgres:a@127.0.0.1:{port}?application_name=llmflow@north",
        "service=llmflow",
    ],
)
def test_every_form_that_psql_takes_reaches_the_database(report, postgres, tmp_path, monkeypatch, dsn):
    (tmp_path / "services").write_text(f"[llmflow]\nhost=127.0.0.1\nport={postgres.port}\nuser=postgres\n")
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    dsn = dsn.format(port=postgres.port, folder=postgres.folder, quoted=quote(str(postgres.folder), safe=""))
    assert "PostgreSQL answers" in report(dsn)


@pytest.mark.parametrize(
    ("written", "meant"),
    [("p%40ss%2F", "p@ss/"), *((same, same) for same in ("p@s?s", "100%", "a+b#c?d=e", "007", "a b:é"))],
)
def test_a_password_arrives_as_it_was_meant(written, meant):
    found = connection_parameters(f"postgres://u:{written}@db.example/x")
    assert found == {"user": "u", "password": meant, "host": "db.example", "dbname": "x"}


@pytest.mark.parametrize(
    ("dsn", "said"),
    [
        ("postgres://u:hidden@db.example/x?pgbouncer=true", 'the option "pgbouncer"'),
        ("host=db.example password=hidden database=x", 'the option "database"'),
        ("hidden==", "must hold a URL"),
        ("postgres://u:/a?hidden=b@db.example/x", "must hold a URL"),
        ("postgres://db.example:5432?user=a@b&password=hidden", "write @ as %40"),
        ("postgres://u:hidden/hidden@db.example/x", "write / as %2F"),
        ("postgres://u:hidden@db.example:99999/x", "port"),
        ("postgres://u:hidden@db..example/x", "must hold a URL"),
        ("postgres://u:hidden@db.example/x?connect_timeout=5s", "connect_timeout"),
        ("postgresql+psycopg://u:hidden@db.example/x", "must hold a URL"),
        ("jdbc:postgresql://db.example/x?password=hidden", "must hold a URL"),
        ("postgres://u:hidden@[::1/x", "must hold a URL"),
        ("postgres://u:hidden@127.0.0.1:{port}/x?sslmode=sure", "sslmode"),
        ("postgres://u:hidden@127.0.0.1:{port}/" + "x" * 64, "longer than"),
        ("host=127.0.0.1 port={port} user=postgres options=-cdefault_transaction_read_only=on", "read only"),
        ("host=127.0.0.1 port={port} user=postgres options=-csearch_path=absent", "may use no schema"),
        ("host=127.0.0.1 port={port} user=postgres options=-cDateStyle=German", "SET DateStyle = ISO"),
        ("host=127.0.0.1 port={port} user=postgres options=-cIntervalStyle=iso_8601", "SET IntervalStyle"),
    ],
)
def test_one_that_cannot_work_is_explained_without_its_password(report, postgres, dsn, said):
    found = report(dsn.format(port=postgres.port))
    assert (said in found, "hidden" in found, "answers" in found) == (True, False, False), found


def test_transactions_read_what_is_committed_whatever_the_servers_default(postgres, django_db_blocker):
    url = f"{postgres.url}/postgres?options=-cdefault_transaction_isolation%3Dserializable"
    with django_db_blocker.unblock(), using_database(db_settings.postgres(url)), transaction.atomic():
        assert connection.cursor().execute("SHOW transaction_isolation").fetchone() == ("read committed",)


@pytest.fixture
def guest(postgres):
    """A role's URL for a database that it does not own, and the owner's connection."""
    url, role = postgres.new_database(), f"role_{uuid.uuid4().hex}"
    with psycopg.connect(url, autocommit=True) as owner:
        owner.execute(f"CREATE ROLE {role} LOGIN")
        yield url.replace("postgres@", f"{role}@"), owner


def test_each_missing_right_is_named_until_the_role_has_them_all(report, guest):
    url, owner = guest
    assert "lacks the right CREATE on the schema public" in report(url)
    with using_database(db_settings.postgres(url)), pytest.raises(CommandError, match="CREATE on the schema"):
        command("migrate")
    owner.execute("GRANT CREATE ON SCHEMA public TO PUBLIC")
    assert "FAILED" not in report(url)
    owner.execute("CREATE TABLE django_migrations (id int, app text, name text, applied timestamptz)")
    owner.execute("GRANT SELECT ON django_migrations TO PUBLIC")
    assert "may not read and write the table django_migrations" in report(url)
    owner.execute("GRANT ALL ON django_migrations TO PUBLIC")
    assert "does not own the table django_migrations" in report(url)


def test_a_database_that_cannot_hold_every_name_fails(report, postgres):
    with psycopg.connect(f"{postgres.url}/postgres", autocommit=True) as owner:
        owner.execute("CREATE DATABASE latin ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")
    assert "FAILED     database: its encoding is LATIN1" in report(f"{postgres.url}/latin")


@pytest.mark.long
def test_serve_names_a_missing_right_in_one_line(guest, configure, tmp_path):
    url, owner = guest
    (tmp_path / "dsn").write_text(url)
    path = configure(POSTGRES, 'listen = "127.0.0.1:0"').path
    for said in ("CREATE on the schema public", "permission denied for table django_migrations"):
        done = manage("serve", "-c", path)
        assert (done.returncode, said in done.stderr, done.stderr.count("\n")) == (1, True, 1), done.stderr
        owner.execute(
            "CREATE TABLE IF NOT EXISTS django_migrations (id int, app text, name text, applied date)"
        )
