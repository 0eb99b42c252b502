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


class Servers:
    def __init__(self, held_slots: HeldSlots) -> None:
        self._held = held_slots.on_server
        self.by_name: dict[str, Server] = {}
        self._serving: dict[str, Server] = {}
        self.capacity = self._borrowing_limit = self._headroom = 0

    def configure(self, settings: Settings, states: Mapping[str, ServerState]) -> None:
        self.by_name = {name: self.by_name.get(name) or Server() for name in settings.servers}
        limits = [limit for limit in settings.servers.values() if limit]
        for name, server in self.by_name.items():
            server.max_active = settings.servers[name]
            if states.get(name, server.state) is not server.state:
                server.state, server.trial = states[name], None
            # A server with no limit is taken to be as large as the others are on average.
            server.size = server.max_active or (sum(limits) / len(limits) if limits else 1.0)
        self._serving = {
            name: server for name, server in self.by_name.items() if server.state is not ServerState.DOWN
        }
        self.capacity = self._capacity_in_service(settings.capacity)
        ceiling = sum(server.max_active or math.inf for server in self._serving.values())
        limit = math.ceil(min(round(self.capacity * settings.overcommit, 6), ceiling))
        self._borrowing_limit, self._headroom = limit - settings.headroom, settings.headroom

    def _capacity_in_service(self, capacity: int) -> int:
        if not self._serving:
            return 0
        serving = sum(Fraction(server.size) for server in self._serving.values())
        return max(1, capacity * serving // sum(Fraction(server.size) for server in self.by_name.values()))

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
        return SlotNeed(tuple(names), slots, ticket.reclaims >= MAX_RECLAIMS)

    def free(self, name: str) -> float:
        server = self._serving[name]
        if server.trial is not None:
            return 0
        return server.max_active - self._held[name] if server.max_active else math.inf

    def any_free(self) -> bool:
        return any(self.free(name) > 0 for name in self._serving)

    def load(self, name: str) -> float:
        return self._held[name] / self._serving[name].size

    def is_up(self, name: str) -> bool:
        return name in self._serving and self._serving[name].state is ServerState.UP

    def is_unlimited(self, name: str) -> bool:
        return name in self._serving and self._serving[name].max_active is None

    def limit_for(self, slots: int) -> int:
        """The most slots that the pool may hold once a borrower of this many slots has started.

        Slots come free one at a time, so one-slot borrowers would take them all before a larger one fitted.
        A larger one may therefore start on one free slot, unless the pool keeps headroom.
        """
        return self._borrowing_limit + (0 if self._headroom else slots - 1)

    def may_lend(self, slots: int) -> bool:
        # Requests that still run on a draining server use none of the capacity that is in service.
        held = sum(self._held[name] for name in self._serving)
        # An empty pool takes anyone, or a request wider than the limit could never run.
        return held + slots <= self.limit_for(slots) or not held
