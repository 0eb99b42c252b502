"""Runs queries for async code that lives outside Django's request handling."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from channels.db import database_sync_to_async
from django.db import Error

from llmflow.core.db.compaction import rebuilds
from llmflow.core.db.faults import cause_of

T = TypeVar("T")

THREADS = 4
DEADLINE_SECONDS = 10.0

_executor = ThreadPoolExecutor(THREADS, thread_name_prefix="database")
# While SQLite's file is rebuilt, each job that writes holds a thread, and keys must still be looked up.
_executor_in_rebuild = ThreadPoolExecutor(8 * THREADS, thread_name_prefix="database")


class DatabaseUnavailable(Exception):
    pass


async def run_query(function: Callable[..., T], *args: Any, deadline: float = DEADLINE_SECONDS) -> T:
    """Calls `function` on a worker thread, and gives its connection back straight afterwards."""
    executor = _executor if rebuilds.seconds_since_last() else _executor_in_rebuild
    call = database_sync_to_async(function, thread_sensitive=False, executor=executor)
    try:
        async with asyncio.timeout(deadline):
            return await call(*args)
    except TimeoutError:
        raise DatabaseUnavailable(f"no answer within {deadline:g} s") from None
    except Error as error:
        raise DatabaseUnavailable(cause_of(error)) from error
