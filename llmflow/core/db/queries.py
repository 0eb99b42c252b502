"""Runs queries for async code that lives outside Django's request handling."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from channels.db import database_sync_to_async
from django.db import Error

from llmflow.core.db.faults import cause_of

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
        raise DatabaseUnavailable(cause_of(error)) from error
