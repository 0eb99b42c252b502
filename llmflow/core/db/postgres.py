"""PostgreSQL's connection pool, with a deadline on every wait in a worker thread."""

import contextlib
import logging
import threading
import time
from collections.abc import Generator
from typing import Any, Self

import psycopg
from psycopg.pq import TransactionStatus
from psycopg_pool import ConnectionPool

POOL_SIZE = 16
MAX_WAITING = 256
# The pool doubles its pause between attempts to reconnect. Starting over this often keeps the pauses short,
# so that a server that is back is found soon.
RECONNECT_SECONDS = 2
LOG_SECONDS = 30

# With these settings, PostgreSQL frees the locks of a replica that has hung, or has given up on a statement.
IDLE_IN_TRANSACTION = "SET {scope} idle_in_transaction_session_timeout = '60s'"
WATCH_CLIENT = "SET client_connection_check_interval = '2s'"


def pool_options(wait_seconds: float) -> dict[str, Any]:
    class Connection(_Connection):
        deadline_seconds = wait_seconds

    return {
        "connection_class": Connection,
        "min_size": 1,
        "max_size": POOL_SIZE,
        "max_waiting": MAX_WAITING,
        "timeout": wait_seconds,
        "reconnect_timeout": RECONNECT_SECONDS,
        "reconnect_failed": _try_again,
    }


def is_behind_pooler(connection: psycopg.Connection[Any]) -> bool:
    """A pooler such as PgBouncer greets its clients with a process ID of its own making."""
    return connection.execute("SELECT pg_backend_pid()").fetchone() != (connection.info.backend_pid,)


def _try_again(pool: ConnectionPool[Any]) -> None:
    pool.check()


class _Connection(psycopg.Connection[Any]):
    """Enforces the deadline in the client, since a frozen server would not enforce `statement_timeout`."""

    deadline_seconds: float
    _shares_sessions = False

    @classmethod
    def connect(cls, *args: Any, **options: Any) -> Self:
        connection = super().connect(*args, **options)
        if is_behind_pooler(connection):
            # A session's setting would stay with the pooler's other clients, and not with this one.
            connection._shares_sessions = True
            return connection
        connection.execute(IDLE_IN_TRANSACTION.format(scope="SESSION"))
        # PostgreSQL does not support it on every platform.
        with contextlib.suppress(psycopg.errors.InvalidParameterValue):
            connection.execute(WATCH_CLIENT)
        return connection

    def _start_query(self) -> Generator[Any, Any, None]:
        """psycopg begins a transaction here, if one is due."""
        was_idle = self.info.transaction_status == TransactionStatus.IDLE
        yield from super()._start_query()
        if was_idle and self._shares_sessions and not self.autocommit:
            yield from self._exec_command(IDLE_IN_TRANSACTION.format(scope="LOCAL"))

    def wait(self, gen: Any, *args: Any, **options: Any) -> Any:
        """Every exchange with the server passes through here."""
        # Commands and migrations run on the main thread. They may take long, and Ctrl-C reaches them.
        if threading.current_thread() is not threading.main_thread():
            gen = self._within_deadline(gen)
        try:
            return super().wait(gen, *args, **options)
        except psycopg.OperationalError:
            # The pool's idle connections are broken too, and it would pause longer after finding each one.
            if self.closed and (pool := getattr(self, "_pool", None)):
                pool.drain()
            raise

    def _within_deadline(self, exchange: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """psycopg resumes this generator ten times a second, so the deadline is seen even in silence."""
        deadline, ready = time.monotonic() + self.deadline_seconds, None
        while time.monotonic() < deadline:
            try:
                wanted = exchange.send(ready)
            except StopIteration as end:
                return end.value
            ready = yield wanted
        self.pgconn.finish()
        raise psycopg.OperationalError(f"no answer within {self.deadline_seconds:g} s")


class _RepeatFilter(logging.Filter):
    """Logs each warning once in `LOG_SECONDS`. During an outage the pool repeats them every second."""

    def __init__(self) -> None:
        self._quiet_until: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        origin, now = (record.pathname, record.lineno), time.monotonic()
        if passes := self._quiet_until.get(origin, 0) <= now:
            self._quiet_until[origin] = now + LOG_SECONDS
        return passes


logging.getLogger("psycopg.pool").addFilter(_RepeatFilter())
