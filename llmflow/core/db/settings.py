"""Django's `DATABASES` entry for SQLite or PostgreSQL."""

from pathlib import Path
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from llmflow.core.config import Config
from llmflow.core.config.postgres_dsn import connection_parameters
from llmflow.core.config.secrets import read_secret
from llmflow.core.data_dir import DATABASE

DATABASE_WAIT_SECONDS = 10


def database(config: Config, data_dir: Path) -> dict[str, Any]:
    if config.store.kind == "postgres" and config.store.dsn_file:
        return postgres(read_secret(config.store.dsn_file, config))
    return sqlite(data_dir / DATABASE)


def sqlite(path: Path) -> dict[str, Any]:
    return {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": path,
        "OPTIONS": {
            # A batch of records from many keys changes more pages than the default cache of 2 MB holds.
            # Some builds do not sync a commit by default, but a spool file is deleted on the strength of one.
            # The `-wal` file lasts as long as the gateway, so it must shrink after a large transaction.
            "init_command": (
                "PRAGMA journal_mode=WAL; PRAGMA cache_size=-32000; PRAGMA synchronous=FULL; "
                "PRAGMA journal_size_limit=16777216"
            ),
            # A deferred transaction that starts to write fails at once if another is writing.
            "transaction_mode": "IMMEDIATE",
            "timeout": DATABASE_WAIT_SECONDS,
        },
    }


def postgres(dsn: str, wait_seconds: int = DATABASE_WAIT_SECONDS) -> dict[str, Any]:
    # An installation on SQLite should not pay for loading the driver.
    from psycopg import IsolationLevel

    from llmflow.core.db.postgres import pool_options

    try:
        options = connection_parameters(dsn)
    except ValueError as error:
        raise ImproperlyConfigured(f"store.dsn_file {error}") from None
    return {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": options.pop("dbname", ""),
        **{name.upper(): options.pop(name, "") for name in ("user", "password", "host", "port")},
        "CONN_MAX_AGE": 0,
        "CONN_HEALTH_CHECKS": True,
        # Behind PgBouncer, the next fetch may go to a session that does not have the cursor.
        "DISABLE_SERVER_SIDE_CURSORS": True,
        "OPTIONS": {
            "connect_timeout": wait_seconds,
            **options,
            # Whatever the server's default, since a write reads again what it finds after taking its lock.
            "isolation_level": IsolationLevel.READ_COMMITTED,
            "pool": pool_options(wait_seconds),
        },
    }
