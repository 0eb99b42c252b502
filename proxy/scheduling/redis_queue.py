"""One pool's queue on a replica: Redis confirms each dispatch, and reports the other replicas' tickets."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from accounts.models.names import NO_RENAMES, Names
from fairshare.replica import RemoteTicket, ReplicaScheduler
from fairshare.slot_time import SlotSeconds
from fairshare.tickets import Decision, Dispatch, Reason, Reclaim, Refusal, Ticket
from llmflow.core.config import Config
from llmflow.core.config.schema import Pool
from proxy.engines.servers import Server
from proxy.limits.counters import Hold
from proxy.limits.redis_counters import RedisCounters, arguments_of
from proxy.scheduling.mirror import Entry, Mirror, entry_of
from proxy.scheduling.queue import Listener, PoolQueue, WantedHold

logger = logging.getLogger(__name__)

# How soon to ask again after a refusal that no event explains.
POLL_SECONDS = 0.1
# How long another replica has to take its turn or to stop its borrower. It may be dead, or disagree.
REPLICA_WAIT_SECONDS = 1.0

_numbers = count(1)


@dataclass(slots=True)
class _LocalTicket:
    """One of this replica's tickets."""

    id: str
    wanted_hold: WantedHold
    # What Redis has been told, or has granted.
    entry: Entry | None = None
    # A dispatch that Redis has yet to answer, and any reclaim of it.
    unconfirmed: list[Decision] = field(default_factory=list)


class RedisQueue(PoolQueue):
    scheduler_class = ReplicaScheduler
    _scheduler: ReplicaScheduler

    def __init__(
        self,
        pool: Pool,
        servers: Collection[Server],
        config: Config,
        clock: Callable[[], float],
        counters: RedisCounters,
        names: Names = NO_RENAMES,
    ) -> None:
        self._counters, self._redis = counters, counters.redis
        self._local: dict[Ticket, _LocalTicket] = {}
        self._events_seen = 0
        self._tick_is_due = self._is_awaiting_turns = self._keeps_history = False
        super().__init__(pool, servers, config, clock, names)
        self._mirror = Mirror(self._redis.replica, self._scheduler, self.tokens_in_flight, clock)
        self._redis.listeners[f"pool:{self.first_name}"] = self._on_event
        self._redis.on_connect.append(self._send_again)
        self._redis.on_renewal.append(self._on_renewal)
        self._send_again()

    def submit(self, ticket: Ticket, listener: Listener, wanted_hold: WantedHold) -> None:
        self._retract(ticket)
        self._local[ticket] = _LocalTicket(f"{self._redis.replica}/{next(_numbers)}", wanted_hold)
        super().submit(ticket, listener, wanted_hold)
        self._publish_demand(ticket)

    def answer_began(self, ticket: Ticket) -> None:
        if entry := self._local[ticket].entry:
            entry["answered"] = True
            # It matters to the others only for a borrower, or where a silent stream counts as waiting.
            if entry["borrowed"] or not self._scheduler.settings.servers.get(entry["server"]):
                self._redis.post("answer_began", entry["id"])
        super().answer_began(ticket)

    def finish(self, ticket: Ticket) -> None:
        self._retract(ticket)
        super().finish(ticket)

    def charge(self, org: str, usage: float) -> None:
        if not self._redis.post(
            "charge", self.first_name, org, float(usage), self._scheduler.settings.half_life
        ):
            super().charge(org, usage)

    def restore_usage(self, usage: Mapping[str, float]) -> None:
        super().restore_usage(usage)
        self._send_again()

    def drain_slot_seconds(self) -> dict[str, SlotSeconds]:
        """Every replica counts the whole pool's slot-seconds, so only one may report them."""
        drained = super().drain_slot_seconds()
        return drained if self._keeps_history else {}

    def tick(self) -> None:
        self._tick_is_due = False
        super().tick()

    def _carry_out(self, decisions: list[Decision]) -> None:
        super()._carry_out(decisions)
        if self._scheduler.expected and not self._is_awaiting_turns:
            self._is_awaiting_turns = True
            _later(REPLICA_WAIT_SECONDS, self._stop_awaiting, set(self._scheduler.expected))

    def _deliver(self, decision: Decision) -> None:
        if isinstance(decision.ticket, RemoteTicket):
            if isinstance(decision, Reclaim):
                _later(REPLICA_WAIT_SECONDS, self._choose_another_victim, decision.ticket)
        elif isinstance(decision, Dispatch):
            self._take(decision)
        elif unconfirmed := self._local[decision.ticket].unconfirmed:
            unconfirmed.append(decision)
        else:
            super()._deliver(decision)

    def _take(self, dispatch: Dispatch) -> None:
        """Asks for the slots, and in the same step for the hold."""
        local = self._local[dispatch.ticket]
        local.unconfirmed, hold = [dispatch], local.wanted_hold()
        entry = entry_of(dispatch.ticket, id=local.id, pool=self.first_name)
        entry |= {"server": dispatch.server, "priority": dispatch.priority, "borrowed": dispatch.borrowed}
        on_answer = partial(self._on_verdict, dispatch, entry, hold, self._events_seen)
        step = ("take", entry, [*self._scheduler.limits(dispatch)], hold and arguments_of(hold))
        if not self._redis.post(*step, on_answer=on_answer):
            asyncio.get_running_loop().call_soon(on_answer, None)

    def _on_verdict(
        self, dispatch: Dispatch, entry: Entry, hold: Hold | None, seen: int, verdict: dict[str, bool] | None
    ) -> None:
        local = self._local.get(dispatch.ticket)
        if local is None or local.id != entry["id"]:
            return
        decisions, local.unconfirmed = local.unconfirmed, []
        if verdict and verdict["granted"]:
            local.entry = entry
            self._scheduler.confirm(dispatch)
            if hold and verdict["held"]:
                self._counters.note_placed(hold)
            for decision in decisions:
                super()._deliver(decision)
            return
        # A reclaim of the refused dispatch was never delivered, so it does not count.
        dispatch.ticket.reclaims -= len(decisions) - 1
        self._put_back(dispatch.ticket, is_cut_off=not verdict)
        if verdict and seen == self._events_seen:
            _later(POLL_SECONDS, self._tick_soon)
        elif verdict:
            self._tick_soon()

    def _put_back(self, ticket: Ticket, *, is_cut_off: bool) -> None:
        """One that was queued already waits for Redis to return. A new one is told at once."""
        self._scheduler.undo(ticket, self._clock())
        is_new = not (ticket.attempts or self._local[ticket].entry)
        if not ticket.need.servers or (is_cut_off and is_new):
            refusal = Refusal(ticket, Reason.CUT_OFF if is_cut_off else Reason.NO_SERVER)
            self._carry_out([refusal, *self._scheduler.finish(ticket, self._clock())])
        else:
            self._publish_demand(ticket)
            self._carry_out([])

    def _publish_demand(self, ticket: Ticket) -> None:
        if not self._scheduler.is_waiting(ticket):
            return
        local, reserved = self._local[ticket], self._scheduler.reserved(ticket.org)
        if not local.entry or (local.entry["servers"], local.entry["reserved"]) != (
            ticket.need.servers,
            reserved,
        ):
            local.entry = entry_of(ticket, id=local.id, pool=self.first_name, reserved=reserved)
            self._redis.post("put_ticket", local.entry)

    def _retract(self, ticket: Ticket) -> None:
        if (local := self._local.pop(ticket, None)) and (local.entry or local.unconfirmed):
            self._redis.post("end_ticket", local.id)

    def _on_event(self, event: list[Any]) -> None:
        if self._mirror.apply(*event):
            self._events_seen += 1
            self._tick_soon()

    def _tick_soon(self) -> None:
        """Once for all the events that arrive together."""
        if not self._tick_is_due:
            self._tick_is_due = True
            asyncio.get_running_loop().call_soon(self.tick)

    def _stop_awaiting(self, expected: set[RemoteTicket]) -> None:
        self._is_awaiting_turns = False
        if late := {ticket.replica for ticket in expected.intersection(self._scheduler.expected)}:
            logger.warning("pool %s passes over replicas that did not take their turn: %s", self.name, late)
            self._mirror.pass_over(late)
        self.tick()

    def _choose_another_victim(self, victim: RemoteTicket) -> None:
        """If it is still running, its replica has not stopped it, and another victim is sought."""
        self._scheduler.note_answer(victim)
        self.tick()

    def _send_again(self) -> None:
        for local in self._local.values():
            if local.entry:
                self._redis.post("put_ticket", local.entry)
        usage, half_life = self._scheduler.usage(self._clock()), self._scheduler.settings.half_life
        self._redis.post("read_pool", self.first_name, usage, half_life, on_answer=self._load)

    def _load(self, pool: dict[str, Any] | None) -> None:
        if pool:
            self._mirror.load(pool)
            self._tick_soon()

    def _on_renewal(self) -> None:
        """Runs at each renewal of the lease, which also makes up for any missed event."""
        if not self._keeps_history:
            self.drain_slot_seconds()
        self._keeps_history = self._redis.is_leader
        # A server's health or a reload may have changed what they wait for.
        for ticket in self._local:
            self._publish_demand(ticket)
        self._mirror.restore()
        self._tick_soon()


def _later(seconds: float, callback: Callable[..., None], *arguments: Any) -> None:
    asyncio.get_running_loop().call_later(seconds, callback, *arguments)
