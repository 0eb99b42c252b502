"""One pool's queue on a replica: it tells the pool's scheduler of its tickets, and hears what is decided."""

import asyncio
import dataclasses
from collections.abc import Callable
from itertools import count
from typing import Any

from fairshare.servers import ServerState
from fairshare.slot_time import SlotSeconds
from fairshare.snapshot import ServerSnapshot, Snapshot
from fairshare.tickets import Decision, Reason, Reclaim, ReclaimCause, Refusal, Ticket
from proxy.limits.counters import Hold
from proxy.limits.redis_counters import RedisCounters, arguments_of
from proxy.scheduling import messages
from proxy.scheduling.messages import Entry, Slots
from proxy.scheduling.pool_lease import PATIENCE_SECONDS, PoolLease
from proxy.scheduling.queue import Listener, PoolQueue, WantedHold

_numbers = count(1)


@dataclasses.dataclass(slots=True)
class _Attempt:
    """One of this replica's tickets, from when it asks for slots until it gives them up."""

    ticket: Ticket
    wanted_hold: WantedHold
    timeout: asyncio.TimerHandle
    asked_at: float
    entry: Entry = dataclasses.field(default_factory=dict)
    hold: Hold | None = None
    reclaim: Reclaim | None = None
    # The ticket's count once that reclaim is carried out. The scheduler decides which kinds count.
    reclaims: int = 0


class RedisQueue(PoolQueue):
    """Its own scheduler is empty unless it holds the pool's lease."""

    def __init__(self, pool: str, clock: Callable[[], float], counters: RedisCounters) -> None:
        super().__init__(pool, clock)
        self._counters, self._redis = counters, counters.redis
        self._by_id: dict[str, _Attempt] = {}
        self._by_ticket: dict[Ticket, _Attempt] = {}
        redis = counters.redis
        self._lease = PoolLease(redis, pool, self._scheduler, clock, self.tick, self._set_servers)
        redis.listeners[f"replica:{pool}"] = lambda message: self._hear(*message)
        redis.on_connect.append(self._send_again)
        redis.on_renewal.append(self._claim)

    @property
    def is_scheduling(self) -> bool:
        return self._lease.is_held and not self._lease.has_lapsed

    def submit(self, ticket: Ticket, listener: Listener, wanted_hold: WantedHold) -> None:
        self.finish(ticket)
        self._listeners[ticket], now = listener, self._clock()
        ticket.start_waiting(now)
        # A little after the scheduler's own timeout, for when there is no scheduler.
        seconds = ticket.queued_at + ticket.longest_wait(self.settings) + PATIENCE_SECONDS - now
        timeout = asyncio.get_running_loop().call_later(seconds, self._refuse, ticket, Reason.TIMEOUT)
        self._by_ticket[ticket] = _Attempt(ticket, wanted_hold, timeout, now)
        self._ask(self._by_ticket[ticket])

    def answer_began(self, ticket: Ticket, pausable: bool = False) -> None:
        attempt = self._by_ticket[ticket]
        attempt.reclaim, ticket.reclaims = None, attempt.entry["reclaims"]
        attempt.entry |= {"answers": attempt.entry.get("answers", 0) + 1, "pausable": pausable}
        self._redis.post("put_entry", attempt.entry)

    def prompt_was_read(self, ticket: Ticket) -> None:
        entry = self._by_ticket[ticket].entry
        entry["prompt_was_read"] = True
        self._redis.post("put_entry", entry)

    def finish(self, ticket: Ticket) -> None:
        if attempt := self._by_ticket.pop(ticket, None):
            del self._listeners[ticket]
            attempt.timeout.cancel()
            self._retract(attempt)

    def charge(self, org: str, usage: float) -> None:
        self._redis.post("tell_scheduler", self.first_name, "usage", {"org": org, "usage": float(usage)})

    def drain_slot_seconds(self) -> dict[str, SlotSeconds]:
        drained = super().drain_slot_seconds()
        return {} if self._lease.has_lapsed else drained

    def _snapshot(self) -> Snapshot:
        # A pool with no model has no scheduler, whose last report would stand for ever.
        report = self._lease.report if self._has_models and not self.is_scheduling else None
        pool = messages.read_report(report)[0] if report else super()._snapshot()
        unreported = {
            url: ServerSnapshot(state=view.state, max_active=view.max_active, held=0, capacity=view.capacity)
            for url, view in self._views.items()
        }
        return dataclasses.replace(pool, servers=unreported | pool.servers)

    def _deliver(self, decision: Decision) -> None:
        self._lease.send(decision)

    def _reconfigure(self) -> None:
        self._set_servers(self._lease.views() if self._lease.is_held else self._views)
        self._send_views()
        self._claim()
        for attempt in list(self._by_ticket.values()):
            entry, servers = attempt.entry, self._in_service(attempt.ticket)
            if servers == entry["servers"]:
                continue
            if "slots_given" not in entry:
                self._ask(attempt)
                continue
            entry["servers"] = servers
            # The scheduler has to know where a running stream could be moved to.
            if entry.get("pausable", entry["paused"]) and not attempt.reclaim:
                self._redis.post("put_entry", entry)

    def _claim(self) -> None:
        # Also while no server has joined, since paused streams wait for one.
        if self._has_models:
            self._lease.claim()
        elif self._lease.is_held:
            self._redis.post("resign", self.first_name)
            self._lease.drop()
            self._set_servers(self._views)

    def _send_views(self) -> None:
        entry_id = f"{self._redis.replica}/{self.first_name}/servers"
        views = {url: list(view) for url, view in self._views.items()}
        self._redis.post("put_entry", {"id": entry_id, "pool": self.first_name, "views": views})

    def _send_again(self) -> None:
        self._lease.drop()
        self._send_views()
        for attempt in list(self._by_ticket.values()):
            if "slots_given" in attempt.entry:
                self._redis.post("put_entry", attempt.entry)
            else:
                self._ask(attempt)

    def _in_service(self, ticket: Ticket) -> list[str]:
        views = self._views.items()
        return [url for url, view in views if url in ticket.servers and view.state is not ServerState.DOWN]

    def _ask(self, attempt: _Attempt) -> None:
        """Under a new ID each time, so that nothing that was decided of an earlier entry applies to it."""
        self._retract(attempt)
        ticket, entry_id = attempt.ticket, f"{self._redis.replica}/{next(_numbers)}"
        if not (servers := self._in_service(ticket)) and not ticket.paused:
            self._refuse(ticket, Reason.NO_SERVER)
            return
        waited = self._clock() - attempt.asked_at
        attempt.entry = messages.entry_of(
            ticket, waited, id=entry_id, pool=self.first_name, servers=servers, avoid=[*ticket.avoid]
        )
        self._by_id[entry_id], attempt.reclaim = attempt, None
        self._redis.post("put_entry", attempt.entry | {"hold": self._hold_for(attempt)})

    def _hold_for(self, attempt: _Attempt) -> tuple[Any, ...] | None:
        attempt.hold = attempt.wanted_hold()
        return attempt.hold and arguments_of(attempt.hold)

    def _retract(self, attempt: _Attempt) -> None:
        if self._by_id.pop(attempt.entry.get("id", ""), None):
            self._redis.post("end_entry", attempt.entry["id"])

    def _hear(self, kind: str, subject: str, *details: Any) -> None:
        if kind == "report":
            self._lease.report = subject
        elif not (attempt := self._by_id.get(subject)):
            # Its end may have been sent with an admission that was refused, and so never have been run.
            self._redis.post("end_entry", subject)
        elif kind == "reclaim":
            self._reclaim(attempt, *details)
        elif "slots_given" in attempt.entry:
            return  # It took an earlier offer, of which the scheduler had not yet heard.
        elif kind == "offer":
            attempt.reclaim = None
            self._redis.post("take", subject, *details, self._hold_for(attempt))
        elif kind == "dispatch":
            self._start(attempt, *details)
        else:
            reason, attempt.ticket.waited_for = details
            self._refuse(attempt.ticket, Reason(reason))

    def _start(self, attempt: _Attempt, slots: Slots, is_held: bool) -> None:
        ticket = attempt.ticket
        attempt.timeout.cancel()
        attempt.entry["slots_given"] = slots
        ticket.attempts += 1
        if attempt.hold:
            self._counters.note_hold(attempt.hold, is_placed=is_held)
        self._listeners[ticket](messages.dispatch_of(ticket, slots))
        if attempt.reclaim:
            self._stop(attempt, attempt.reclaim)

    def _reclaim(self, attempt: _Attempt, answers: int, reclaims: int, cuts_stream: bool, cause: str) -> None:
        # If it was decided before the latest `answer_began`, the scheduler chooses again on hearing of that.
        if attempt.reclaim or answers != attempt.entry.get("answers", 0):
            return
        attempt.reclaim, attempt.reclaims = (
            Reclaim(attempt.ticket, cuts_stream, ReclaimCause(cause)),
            reclaims,
        )
        if "slots_given" in attempt.entry:
            self._stop(attempt, attempt.reclaim)

    def _stop(self, attempt: _Attempt, reclaim: Reclaim) -> None:
        attempt.ticket.reclaims = attempt.reclaims
        self._listeners[attempt.ticket](reclaim)

    def _refuse(self, ticket: Ticket, reason: Reason) -> None:
        listener = self._listeners[ticket]
        self.finish(ticket)
        listener(Refusal(ticket, reason))
