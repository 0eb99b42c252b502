"""Runs queries for async code that lives outside Django's request handling."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from channels.db import database_sync_to_async
from django.db import Error, connection
from django.db.migrations.executor import MigrationExecutor

T = TypeVar("T")

THREADS = 4
DEADLINE_SECONDS = 10.0

_executor = ThreadPoolExecutor(THREADS, thread_name_prefix="database")


class DatabaseUnavailable(Exception):
    pass


async def run_query(function: Callable[..., T], *args: Any, deadline: float = DEADLINE_SECONDS) -> T:
    """Calls `function` on a worker thread, and gives its connection back straight afterwards."""
    call = database_sync_to_async(function, thread_sensitive=False, executor=_executor)
    try:
        async with asyncio.timeout(deadline):
            return await call(*args)
    except TimeoutError:
        raise DatabaseUnavailable(f"no answer within {deadline:g} s") from None
    except Error as error:
        raise DatabaseUnavailable(str(error).partition("\n")[0]) from error


def missing_migration() -> str | None:
    """The first migration that the database has not had, if any."""
    executor = MigrationExecutor(connection)
    plan = executor.migration_plan(executor.loader.graph.leaf_nodes())
    return str(plan[0][0]) if plan else None
