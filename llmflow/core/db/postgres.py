"""PostgreSQL's pool, and connections on which no worker thread waits for good."""

import contextlib
import logging
import threading
import time
from collections.abc import Generator
from typing import Any, Self

import psycopg
from psycopg_pool import ConnectionPool

POOL_SIZE = 16
MAX_WAITING = 256
# The pool doubles its pauses for as long as one run of attempts lasts. Short runs find a returned server.
RECONNECT_SECONDS = 2
LOG_SECONDS = 30

# With these, the server frees the locks of a replica that has hung, or has given up on a statement.
SESSION = {"idle_in_transaction_session_timeout": "60s", "client_connection_check_interval": "2s"}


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


def _try_again(pool: ConnectionPool[Any]) -> None:
    pool.check()


class _Connection(psycopg.Connection[Any]):
    """The deadline is kept on this side, since a frozen server enforces no `statement_timeout`."""

    deadline_seconds: float

    @classmethod
    def connect(cls, *args: Any, **options: Any) -> Self:
        connection = super().connect(*args, **options)
        for name, value in SESSION.items():
            # Not every platform has both.
            with contextlib.suppress(psycopg.errors.InvalidParameterValue):
                connection.execute("SELECT set_config(%s, %s, false)", [name, value])
        return connection

    def wait(self, gen: Any, *args: Any, **options: Any) -> Any:
        """Every exchange with the server passes through here."""
        # Commands and migrations run on the main thread. They may take long, and Ctrl-C reaches them.
        if threading.current_thread() is not threading.main_thread():
            gen = self._within_deadline(gen)
        try:
            return super().wait(gen, *args, **options)
        except psycopg.OperationalError:
            # The idle ones are as dead, and the pool would pause for longer after finding each.
            if self.closed and (pool := getattr(self, "_pool", None)):
                pool.drain()
            raise

    def _within_deadline(self, exchange: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """psycopg resumes it ten times a second, even when nothing has arrived."""
        deadline, ready = time.monotonic() + self.deadline_seconds, None
        while time.monotonic() < deadline:
            try:
                wanted = exchange.send(ready)
            except StopIteration as end:
                return end.value
            ready = yield wanted
        self.pgconn.finish()
        raise psycopg.OperationalError(f"no answer within {self.deadline_seconds:g} s")


class _Seldom(logging.Filter):
    """During an outage the pool repeats the same few warnings every second."""

    def __init__(self) -> None:
        self._quiet_until: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        origin, now = (record.pathname, record.lineno), time.monotonic()
        if passes := self._quiet_until.get(origin, 0) <= now:
            self._quiet_until[origin] = now + LOG_SECONDS
        return passes


logging.getLogger("psycopg.pool").addFilter(_Seldom())
