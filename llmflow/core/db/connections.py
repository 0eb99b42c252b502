"""Connections other than those that Django opens for each request."""

import contextlib
import sqlite3
from collections.abc import Iterator
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connection, connections
from django.db.utils import ConnectionHandler


def is_yet_to_be_created(settings: dict[str, Any]) -> bool:
    return settings["ENGINE"].endswith("sqlite3") and not settings["NAME"].exists()


@contextlib.contextmanager
def using_database(settings: dict[str, Any]) -> Iterator[None]:
    """Sends all of this thread's queries to that database, through a single connection."""
    # A pool would open further connections, and report a timeout in place of why it cannot connect.
    options = {name: value for name, value in settings["OPTIONS"].items() if name != "pool"}
    other = ConnectionHandler({DEFAULT_DB_ALIAS: settings | {"OPTIONS": options}})[DEFAULT_DB_ALIAS]
    usual, connections[DEFAULT_DB_ALIAS] = connections[DEFAULT_DB_ALIAS], other
    try:
        yield
    finally:
        connections[DEFAULT_DB_ALIAS] = usual
        other.close()


def keep_sqlite_readable() -> sqlite3.Connection | None:
    """Until the result is closed, SQLite can be read on a full disk.

    A reader needs the `-shm` file, which the last connection to close deletes and the next must write anew.
    """
    if connection.vendor != "sqlite":
        return None
    with connection.wrap_database_errors:
        idle = sqlite3.connect(connection.settings_dict["NAME"], check_same_thread=False)
        idle.execute("PRAGMA schema_version").fetchall()
    return idle
