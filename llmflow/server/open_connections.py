"""All of one process's connections from clients, and the requests that they have started."""

import asyncio
import resource
import time
from typing import Protocol

from llmflow.core import config
from proxy.errors import ApiError, unavailable
from proxy.limits.memory import Account

# For the database, Redis, the spool and the logs.
OTHER_DESCRIPTORS = 64


class Member(Protocol):
    @property
    def is_answering(self) -> bool: ...

    def is_overdue(self, now: float) -> bool: ...

    def expire(self) -> None: ...

    def begin_drain(self) -> None: ...


class OpenConnections:
    def __init__(self) -> None:
        self.members: set[Member] = set()
        # Each connection counts as 1.
        self.account = Account("limits.max_connections", _most_connections, _too_many)
        self.tasks: set[asyncio.Task[None]] = set()
        self.draining = False

    async def enforce_deadlines(self) -> None:
        now = time.monotonic()
        for connection in [member for member in self.members if member.is_overdue(now)]:
            connection.expire()
        await self.account.report()

    def drain(self) -> None:
        self.draining = True
        for member in list(self.members):
            member.begin_drain()

    @property
    def are_busy(self) -> bool:
        return any(member.is_answering for member in self.members)


def _most_connections() -> int:
    """A running request needs a second descriptor, for its engine."""
    most, descriptors = config.current().limits.max_connections, resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if descriptors == resource.RLIM_INFINITY:
        return most
    return min(most, max(1, (descriptors - OTHER_DESCRIPTORS) // 2))


def _too_many() -> ApiError:
    return unavailable("overloaded", "The gateway has too many open connections, and you have the most.")
