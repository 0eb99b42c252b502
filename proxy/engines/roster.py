"""Follows the stored joins and drains, and ends the leases that run out.

A lease is timed on this process's own clock, from when it saw the last renewal. So the replicas' clocks need
not agree, and time in which the gateway or its database was down counts against no server.
"""

import asyncio
import math
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import NamedTuple, TypeVar

from django.utils import timezone

from llmflow.core.config import Config
from llmflow.core.db.queries import DatabaseUnavailable, run_query
from llmflow.core.jobs import Job
from proxy.engines import drains, leases
from proxy.engines.catalogue import Catalogue, Joined

T = TypeVar("T")

# A lease that ran out longer ago than this while no gateway ran is over: its address may be another's by now.
MAX_LAPSE = timedelta(minutes=15)
MAX_READ_SECONDS = 5.0
MAX_STORE_SECONDS = 10
MIN_PAUSE_SECONDS = 0.05


class _Lease(NamedTuple):
    server: Joined
    # As it is stored. Every renewal changes it.
    expires_at: datetime
    # On this process's clock. Minus infinity if it had lapsed when this process first saw it.
    deadline: float


class Roster:
    def __init__(self, config: Config, clock: Callable[[], float], on_change: Callable[[], None]) -> None:
        """`on_change` is called when `catalogue` has been replaced, other than by `configure`."""
        self._clock, self._on_change = clock, on_change
        # Has the other replicas read again now.
        self.tell_others: Callable[[], None] = lambda: None
        self._leases: dict[str, _Lease] = {}
        # By address, with the time since which that server has been missing.
        self._drains: dict[str, datetime | None] = {}
        self._reading, self._storing = asyncio.Lock(), asyncio.Semaphore(2)
        # While this is so, the next read gives each server a whole lease again.
        self._could_not_renew = False
        self._is_closed = False
        self.read_job = Job("follow-servers", self.refresh, self._pause_between_reads)
        # Apart from the other, so that a database that hangs cannot keep a server from being drained.
        self.drain_job = Job("drain-ending-servers", self._drain_ending, self._seconds_to_next_drain)
        self.configure(config)

    def configure(self, config: Config) -> None:
        self._config = config
        self.catalogue = self._build()
        self.drain_job.wake()

    def follow_reload(self) -> None:
        """The file may now let servers join, or have dropped one that was drained."""
        if self._drains or self._pause_between_reads():
            self.read_job.wake()

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        await self.refresh()
        drains.servers_changed.connect(self._on_stored_change)

    def close(self) -> None:
        self._is_closed = True
        drains.servers_changed.disconnect(self._on_stored_change)

    def expires_at(self, base_url: str) -> datetime | None:
        """When a joined server's lease runs out, unless it is renewed."""
        joined = (entry := self.catalogue.servers.get(base_url)) and entry.joined
        return lease.expires_at if joined and (lease := self._leases.get(joined.name)) else None

    def note_renewal(self, server: Joined, expires_at: datetime) -> bool:
        """Says whether the catalogue has the server as it now describes itself."""
        if (known := self._leases.get(server.name)) is None or known.server != server:
            return False
        self._leases[server.name] = _Lease(server, expires_at, self._clock() + server.lease)
        return True

    async def store(self, change: Callable[..., T], *args: object) -> T:
        """Runs a function of `leases`. Servers take turns, so that a crowd of them cannot hold up keys."""
        try:
            async with asyncio.timeout(MAX_STORE_SECONDS), self._storing:
                return await run_query(change, *args)
        except (DatabaseUnavailable, TimeoutError) as error:
            self._could_not_renew = True
            raise DatabaseUnavailable(str(error)) from error

    async def end_overdue_leases(self) -> None:
        if self._overdue():
            await self.refresh()

    async def refresh(self) -> None:
        async with self._reading:
            try:
                await self._read()
                if overdue := self._overdue():
                    await run_query(leases.expire, overdue)
                    await self._read()
                self._publish()
                if drains.need_tidying(self._drains, self.catalogue.servers):
                    await run_query(drains.tidy, self.catalogue.servers)
                    await self._read()
            except DatabaseUnavailable:
                self._could_not_renew = True
                raise

    async def _read(self) -> None:
        before = dict(self._leases)
        stored, self._drains = await run_query(_read_stored)
        # What was renewed meanwhile is newer than what has been read.
        renewed = {name: lease for name, lease in self._leases.items() if lease is not before.get(name)}
        self._leases = {
            server.name: renewed.get(server.name)
            or _Lease(server, expires_at, self._deadline(server, expires_at, before.get(server.name)))
            for server, expires_at in stored.items()
        }
        self._could_not_renew = False

    def _deadline(self, server: Joined, expires_at: datetime, known: _Lease | None) -> float:
        if known is None and timezone.now() - expires_at > MAX_LAPSE:
            return -math.inf
        is_extended = self._could_not_renew and known and known.deadline > -math.inf
        if known and known.expires_at == expires_at and not is_extended:
            return known.deadline
        return self._clock() + server.lease

    def _overdue(self) -> dict[str, datetime]:
        now = self._clock()
        return {name: lease.expires_at for name, lease in self._leases.items() if lease.deadline <= now}

    def _build(self) -> Catalogue:
        joined = [lease.server for lease in self._leases.values() if lease.deadline > -math.inf]
        return Catalogue.of(self._config, joined, self._drains)

    def _publish(self) -> None:
        if not self._is_closed and (catalogue := self._build()).servers != self.catalogue.servers:
            self.catalogue = catalogue
            self.drain_job.wake()
            self._on_change()

    async def _drain_ending(self) -> None:
        self._publish()

    def _seconds_to_next_drain(self) -> float | None:
        servers, now = self.catalogue.servers.values(), timezone.now()
        times = [each.drains_at for each in servers if each.drains_at]
        # At most so long, since the time of day can be set.
        return _pause((min(times) - now).total_seconds(), MAX_READ_SECONDS) if times else None

    def _pause_between_reads(self) -> float | None:
        config = self._config
        may_join = any(model.join for model in config.models.values())
        # With SQLite there is no other replica, and this one hears of its own changes.
        if not (may_join or self._leases or any(self._drains.values()) or config.store.kind == "postgres"):
            return None
        longest = min(config.health.interval, MAX_READ_SECONDS)
        if self._could_not_renew or not self._leases:
            return longest
        return _pause(min(lease.deadline for lease in self._leases.values()) - self._clock(), longest)

    def _on_stored_change(self, **signal: object) -> None:
        self._loop.call_soon_threadsafe(self.read_job.wake)
        self._loop.call_soon_threadsafe(self.tell_others)


def stored_catalogue(config: Config) -> Catalogue:
    """For a command, which has no running gateway to ask."""
    stored, drained = _read_stored()
    return Catalogue.of(config, [server for server, end in stored.items() if end > timezone.now()], drained)


def _read_stored() -> tuple[dict[Joined, datetime], dict[str, datetime | None]]:
    return leases.read(), drains.read()


def _pause(seconds: float, longest: float) -> float:
    return min(max(seconds, MIN_PAUSE_SECONDS), longest)
