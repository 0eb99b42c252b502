"""Makes an admin request's queries give way to the event loop, and stop when its reader has left."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

from django.db import OperationalError
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.dispatch import receiver

from llmflow.core.threads import wait_for_loop

# After working this long, a thread waits for the event loop to catch up, but for no longer than the second.
WORK_SECONDS, MAX_PAUSE_SECONDS = 0.005, 0.1
# SQLite takes a few milliseconds for this many of its instructions.
SQLITE_STEPS = 200_000
CANCEL_SECONDS = 2

# Has the `reader` of the request that the thread was started for.
_thread = threading.local()


class ReaderLeft(BaseException):
    """Not an `Exception`, so that no view logs it as a failure or makes a page about it."""


class Reader:
    """Whoever waits for the answer to one request. Make it on the event loop."""

    def __init__(self, *, stops_work: bool) -> None:
        self._loop = asyncio.get_running_loop()
        self._may_stop, self._has_left = stops_work, False
        self._gave_way_at = time.monotonic()
        # Held while cancelling, so that the connection cannot pass to another request meanwhile.
        self._lock = threading.Lock()
        self._busy_postgres: Any = None

    def attach(self) -> None:
        """Call it on the request's own thread. Shared threads do work that others wait for."""
        _thread.reader = self

    def leave(self) -> None:
        self._has_left = True
        if self._must_stop() and self._busy_postgres:
            threading.Thread(target=self._cancel_postgres, daemon=True).start()

    def _must_stop(self) -> bool:
        return self._has_left and self._may_stop

    def give_way(self) -> None:
        """Threads share the interpreter with the event loop, so the busier that is, the less they may do."""
        if time.monotonic() - self._gave_way_at > WORK_SECONDS and not self._loop.is_closed():
            wait_for_loop(self._loop, MAX_PAUSE_SECONDS)
            self._gave_way_at = time.monotonic()
        if self._must_stop():
            raise ReaderLeft

    def watch(self, database: BaseDatabaseWrapper) -> None:
        if database.vendor == "sqlite":
            database.connection.set_progress_handler(self._must_stop, SQLITE_STEPS)
        # The wrapper outlives a connection that is closed and opened again.
        if self._execute not in database.execute_wrappers:
            database.execute_wrappers.append(self._execute)

    def _execute(self, execute: Callable[..., Any], sql: str, params: Any, many: bool, context: Any) -> Any:
        database = context["connection"]
        # A transaction holds the write lock, so it is not slowed. What follows a change must be done too.
        if database.in_atomic_block:
            self._may_stop = False
            return execute(sql, params, many, context)
        self._busy_postgres = database.connection if database.vendor == "postgresql" else None
        try:
            self.give_way()
            return execute(sql, params, many, context)
        except OperationalError:
            self.give_way()
            raise
        finally:
            with self._lock:
                self._busy_postgres = None

    def _cancel_postgres(self) -> None:
        # If this fails, the statement still ends at the pool's deadline.
        with self._lock, contextlib.suppress(Exception):
            if self._busy_postgres:
                self._busy_postgres.cancel_safe(timeout=CANCEL_SECONDS)


def give_way() -> None:
    """Call it in long work that makes no queries, and before blaming the database for a failed one."""
    if reader := getattr(_thread, "reader", None):
        reader.give_way()


@receiver(connection_created)
def _watch(connection: BaseDatabaseWrapper, **signal: Any) -> None:
    if reader := getattr(_thread, "reader", None):
        reader.watch(connection)
