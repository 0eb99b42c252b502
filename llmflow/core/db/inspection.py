"""A look into a configuration's database, for the commands that do not run on it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.utils import ConnectionHandler

ALIAS = "inspected"


def is_yet_to_be_created(settings: dict[str, Any]) -> bool:
    return settings["ENGINE"].endswith("sqlite3") and not settings["NAME"].exists()


@contextlib.contextmanager
def inspecting(settings: dict[str, Any]) -> Iterator[BaseDatabaseWrapper]:
    # A connection pool would report a timeout in place of the reason why it cannot connect.
    settings["OPTIONS"].pop("pool", None)
    # Queries find a connection by its alias, and "default" is a throwaway database in these commands.
    connection = connections[ALIAS] = ConnectionHandler({"default": {}, ALIAS: settings})[ALIAS]
    try:
        yield connection
    finally:
        connection.close()
        del connections[ALIAS]
