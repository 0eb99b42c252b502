"""One pool's scheduler on the event loop: its clock, its one timer, and the delivery of its decisions.

The scheduler and Redis know a pool, an organisation and a team by its first name. So a rename changes nothing
for running and waiting requests, for past usage, or between replicas that reload at different times.
"""

import asyncio
import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from accounts.models.names import NO_RENAMES, Names
from fairshare.scheduler import Scheduler
from fairshare.servers import ServerState
from fairshare.settings import Settings
from fairshare.slot_time import SlotSeconds
from fairshare.snapshot import Snapshot
from fairshare.tickets import Decision, Reason, Refusal, Ticket
from llmflow.core.config import Config
from llmflow.core.config.schema import Pool
from proxy.engines.capacity import LongRequest
from proxy.engines.catalogue import ServerEntry
from proxy.engines.servers import Server
from proxy.limits.counters import Hold

# uvloop's timers count in milliseconds, and a shorter one would spin.
SHORTEST_DELAY = 0.001

Listener = Callable[[Decision], None]
# Gives the hold that a request needs, so that a `RedisQueue` can place it together with the slots.
WantedHold = Callable[[], Hold | None]


class View(NamedTuple):
    """What one replica knows of a server."""

    state: ServerState
    max_active: int | None
    draining: bool
    capacity: int | None
    keeps_probe_slot: bool

    @classmethod
    def of(cls, server: Server) -> "View":
        return cls(
            server.state, server.max_active, server.draining, server.capacity.slots, server.keeps_probe_slot
        )


Views = Mapping[str, View]


class PoolQueue:
    """Call `configure` before anything else."""

    def __init__(self, first_name: str, clock: Callable[[], float]) -> None:
        self.first_name = first_name
        # By address, which is how the scheduler and the other replicas know a server.
        self.servers: dict[str, Server] = {}
        self._views: Views = {}
        self._follows_servers = self._has_models = False
        self._long_requests: Sequence[LongRequest] | None = None
        self.is_stopping = False
        self._clock = clock
        self.settings = Settings(capacity=0, shares={}, servers={})
        self._scheduler = Scheduler(self.settings, clock())
        self._listeners: dict[Ticket, Listener] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf

    def configure(
        self, pool: Pool, servers: Collection[Server], config: Config, names: Names = NO_RENAMES
    ) -> None:
        self.name, self.names, self._follows_servers = pool.name, names, pool.capacity is None
        self._has_models = any(model.pool == pool.name for model in config.models.values())
        self._adopt(settings_of(pool, servers, config, names), servers)

    @property
    def is_scheduling(self) -> bool:
        return True

    def follow_long_requests(self, long_requests: Sequence[LongRequest]) -> None:
        self._long_requests = long_requests
        for server in self.servers.values():
            server.capacity.step(long_requests)
        self._follow(*self.servers.values())

    def withdraw(self) -> None:
        self._has_models = False
        self._adopt(self.settings, [])

    def stop_admitting(self) -> None:
        """Wakes every waiter, which then leaves the queue. One that runs or is paused goes on."""
        self.is_stopping = True
        for ticket, listener in self._listeners.items():
            if not ticket.paused:
                listener(Refusal(ticket, Reason.STOPPING))

    def _adopt(self, settings: Settings, servers: Collection[Server]) -> None:
        for former in self.servers.values():
            former.on_change = lambda server: None
        self.servers = {server.base_url: server for server in servers}
        for server in servers:
            server.on_change, server.capacity.long_requests = self._follow, self._long_requests
        self.settings, self._views = settings, self._own_views()
        self._reconfigure()

    def submit(self, ticket: Ticket, listener: Listener, wanted_hold: WantedHold) -> None:
        """Queues a ticket, or queues it again. The listener may hear of it before this returns."""
        enter = self._scheduler.requeue if ticket in self._listeners else self._scheduler.submit
        self._listeners[ticket] = listener
        self._carry_out(enter(ticket, self._clock()))

    def answer_began(self, ticket: Ticket, pausable: bool = False) -> None:
        self._carry_out(self._scheduler.answer_began(ticket, self._clock(), pausable))

    def prompt_was_read(self, ticket: Ticket) -> None:
        self._carry_out(self._scheduler.prompt_was_read(ticket, self._clock()))

    def finish(self, ticket: Ticket) -> None:
        if self._listeners.pop(ticket, None):
            self._carry_out(self._scheduler.finish(ticket, self._clock()))

    def charge(self, org: str, usage: float) -> None:
        self._scheduler.charge(org, usage, self._clock())

    def restore_usage(self, usage: Mapping[str, float]) -> None:
        """For usage from the ledger, which every replica has read."""
        for org, amount in usage.items():
            self._scheduler.charge(org, amount, self._clock())

    def snapshot(self) -> Snapshot:
        """Under the current names."""
        snapshot, current = self._snapshot(), self.names.current
        orgs = {
            current("org", name): dataclasses.replace(
                org, teams={current("team", team): state for team, state in org.teams.items()}
            )
            for name, org in snapshot.orgs.items()
        }
        return dataclasses.replace(snapshot, orgs=orgs)

    def drain_slot_seconds(self) -> dict[str, SlotSeconds]:
        return self._scheduler.drain_slot_seconds(self._clock())

    def tick(self) -> None:
        self.stop_timer()
        self._carry_out(self._scheduler.tick(self._clock()))

    def stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._timer_due = None, math.inf

    def _follow(self, *servers: Server) -> None:
        if any(self._views[server.base_url] != View.of(server) for server in servers):
            self._views = self._own_views()
            self._reconfigure()

    def _own_views(self) -> Views:
        return {url: View.of(server) for url, server in self.servers.items()}

    def _reconfigure(self) -> None:
        self._set_servers(self._views)

    def _set_servers(self, views: Views) -> None:
        limits = {url: view.max_active for url, view in views.items()}
        states = {url: view.state for url, view in views.items()}
        draining = frozenset(url for url, view in views.items() if view.draining)
        probing = frozenset(url for url, view in views.items() if view.keeps_probe_slot)
        settings = dataclasses.replace(self.settings, servers=limits, draining=draining, probing=probing)
        if self._follows_servers:
            # A replica that has yet to reload may still have the pool's capacity from the file.
            capacities = {url: view.capacity or view.max_active or 1 for url, view in views.items()}
            in_service = [url for url, state in states.items() if state is not ServerState.DOWN]
            settings = settings.following(capacities, in_service)
        self._carry_out(self._scheduler.reconfigure(settings, self._clock(), states))

    def _snapshot(self) -> Snapshot:
        return self._scheduler.snapshot(self._clock())

    def _deliver(self, decision: Decision) -> None:
        self._listeners[decision.ticket](decision)

    def _carry_out(self, decisions: list[Decision]) -> None:
        for decision in decisions:
            self._deliver(decision)
        # A timer that has become too early is left to run: a needless tick costs less than moving it.
        if (due := self._scheduler.next_tick) is not None and due < self._timer_due:
            self.stop_timer()
            delay = max(due - self._clock(), SHORTEST_DELAY)
            self._timer, self._timer_due = asyncio.get_running_loop().call_later(delay, self.tick), due


def settings_of(
    pool: Pool, servers: Collection[Server | ServerEntry], config: Config, names: Names = NO_RENAMES
) -> Settings:
    """Where the pool sets no capacity, it is 0 until `Settings.following` is given the servers'."""
    return Settings(
        capacity=pool.capacity or 0,
        shares={names.first("org", org.name): org.share for org in config.orgs.values()},
        servers={server.base_url: server.max_active for server in servers},
        weights={names.first("team", name): team.weight for name, team in config.teams.items()},
        overcommit=pool.overcommit,
        headroom=pool.headroom,
        queue_size=pool.queue_size,
        queue_bytes=pool.queue_bytes,
        queue_timeout=pool.queue_timeout,
        batch_queue_timeout=pool.batch_queue_timeout,
        reclaim_after=pool.reclaim_after,
        reclaim_streams=pool.reclaim_streams,
        pause_streams=pool.pause_streams,
        max_pause=pool.max_pause,
        reclaimable_slots=pool.reclaimable_slots,
        half_life=config.fairshare.half_life,
    )
