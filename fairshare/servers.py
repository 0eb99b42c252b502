"""A pool's servers: which are in service, how much room each has, and the capacity that follows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from fractions import Fraction

from fairshare.held_slots import HeldSlots
from fairshare.settings import Settings
from fairshare.tickets import MAX_RECLAIMS, SlotNeed, Ticket


class ServerState(StrEnum):
    UP = "up"
    # One request at a time, as a half-open breaker allows.
    TRIAL = "trial"
    # Failing or draining: the server gets no new requests, and its running ones go on.
    DOWN = "down"


@dataclass(slots=True)
class Server:
    max_active: int | None = None
    state: ServerState = ServerState.UP
    trial: Ticket | None = None
    size: float = 1.0
    probe_slots: int = 0


class Servers:
    def __init__(self, held_slots: HeldSlots) -> None:
        self._held = held_slots.on_server
        self.by_name: dict[str, Server] = {}
        self._serving: dict[str, Server] = {}
        self.settings = Settings(capacity=0, shares={}, servers={})
        self.capacity = self.borrowing_limit = 0

    def configure(self, settings: Settings, states: Mapping[str, ServerState]) -> None:
        self.settings = settings
        self.by_name = {name: self.by_name.get(name) or Server() for name in settings.servers}
        limits = [limit for limit in settings.servers.values() if limit]
        for name, server in self.by_name.items():
            server.max_active = settings.servers[name]
            if states.get(name, server.state) is not server.state:
                server.state, server.trial = states[name], None
            # A server with no limit is taken to be as large as the others are on average.
            size = server.max_active or (sum(limits) / len(limits) if limits else 1.0)
            server.size = settings.server_capacities.get(name, size)
            server.probe_slots = int(name in settings.probing)
        if settings.overcommit is None:
            self._limit_unlimited(settings.capacity)
        self._serving = {
            name: server for name, server in self.by_name.items() if server.state is not ServerState.DOWN
        }
        self.capacity = self._capacity_in_service(settings.capacity)
        ceiling = sum(server.max_active or math.inf for server in self._serving.values())
        limit = math.ceil(min(round(self.capacity * settings.lending_factor, 6), ceiling))
        self.borrowing_limit = limit - settings.headroom

    def _limit_unlimited(self, capacity: int) -> None:
        """Whatever a server is sent beyond its part of the capacity may queue there, in order of arrival."""
        total = sum(Fraction(server.size) for server in self.by_name.values())
        for server in self.by_name.values():
            part = math.ceil(capacity * Fraction(server.size) / total)
            server.max_active = server.max_active or max(1, part)

    def _capacity_in_service(self, capacity: int) -> int:
        if not self._serving:
            return 0
        serving = sum(Fraction(server.size) for server in self._serving.values())
        return max(1, capacity * serving // sum(Fraction(server.size) for server in self.by_name.values()))

    def limits(self) -> dict[str, int | None]:
        return {name: server.max_active for name, server in self.by_name.items()}

    def need(self, ticket: Ticket) -> SlotNeed:
        """The slots that the ticket needs, and the servers that could run it, in the settings' order."""
        names = [name for name in self._serving if name in ticket.servers]
        if ticket.avoid:
            # A retry waits for another server, since the one that failed it would always have room.
            names = [name for name in names if name not in ticket.avoid] or names
        slots = ticket.slots
        if slots > 1 and names:
            sizes = {name: self._serving[name].max_active or slots for name in names}
            slots = min(slots, max(sizes.values()))
            names = [name for name in names if sizes[name] >= slots]
        at_reclaim_limit = ticket.reclaims >= MAX_RECLAIMS and not (ticket.paused or ticket.is_line)
        may_hold_on = self.settings.reclaimable_slots > 0 and not ticket.stays_reclaimable(self.settings)
        return SlotNeed(tuple(names), slots, at_reclaim_limit, ticket.batch, ticket.paused, may_hold_on)

    def free(self, name: str) -> float:
        server = self._serving[name]
        if server.trial is not None:
            return 0
        return server.max_active - server.probe_slots - self._held[name] if server.max_active else math.inf

    def any_free(self) -> bool:
        return any(self.free(name) > 0 for name in self._serving)

    def load(self, name: str) -> float:
        return self._held[name] / self._serving[name].size

    def is_up(self, name: str) -> bool:
        return name in self._serving and self._serving[name].state is ServerState.UP

    def is_leaving(self, name: str) -> bool:
        """Whether it is draining or gone. One that has only failed may still finish what it runs."""
        return name not in self._serving and (name not in self.by_name or name in self.settings.draining)

    def is_unlimited(self, name: str) -> bool:
        return name in self._serving and self._serving[name].max_active is None

    def held_in_service(self) -> int:
        """Requests that still run on a draining server use none of the capacity that is in service."""
        return sum(self._held[name] for name in self._serving)
