"""A pool's lease. While this replica holds it, every replica's tickets are in this replica's scheduler."""

import asyncio
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fairshare.scheduler import Scheduler
from fairshare.servers import ServerState
from fairshare.tickets import Decision, Dispatch, Reason, Reclaim, Refusal, Ticket
from proxy.scheduling import messages
from proxy.scheduling.messages import Entry, Slots
from proxy.scheduling.queue import View, Views

if TYPE_CHECKING:
    from proxy.redis.client import RedisClient

logger = logging.getLogger(__name__)

# A scheduler that has not renewed its replica's lease for this long may be deposed.
TERM_SECONDS = 2.5
# How long a replica has to take a slot or to stop a borrower.
PATIENCE_SECONDS = 1.0

_BEST_FIRST = list(ServerState)


@dataclass(slots=True)
class _Known:
    id: str
    replica: str
    ticket: Ticket
    # What the scheduler counts it as holding, and whether Redis does too.
    slots: Slots | None = None
    is_taken: bool = False
    # How often its replica has said that its answer began. A reclaim holds only until it says so again.
    answers: int = 0
    reclaim: Reclaim | None = None


class PoolLease:
    def __init__(
        self,
        redis: "RedisClient",
        pool: str,
        scheduler: Scheduler,
        clock: Callable[[], float],
        tick: Callable[[], None],
        set_servers: Callable[[Views], None],
    ) -> None:
        self._redis, self._pool, self._scheduler, self._clock = redis, pool, scheduler, clock
        self._tick, self._set_servers = tick, set_servers
        self.is_held = self._has_news = False
        self._renewed_at = 0.0
        # The latest scheduler's snapshot and handover. Every replica keeps them, since Redis may not.
        self.report: str | None = None
        self._by_id: dict[str, _Known] = {}
        self._by_ticket: dict[Ticket, _Known] = {}
        self._views: dict[str, Views] = {}
        # The tickets whose replica has only just spoken for them, and so is there to run them.
        self._fresh: set[Ticket] = set()
        self._passed_over: dict[str, list[_Known]] = {}
        redis.listeners[f"scheduler:{pool}"] = lambda message: self._hear(*message)

    @property
    def has_lapsed(self) -> bool:
        return self._clock() - self._renewed_at > TERM_SECONDS

    def claim(self) -> None:
        asked_at = self._clock()

        def on_answer(is_held: bool | None) -> None:
            if not is_held:
                self.drop()
            elif self.is_held:
                self._renewed_at, now = asked_at, self._clock()
                report = messages.write_report(self._scheduler.snapshot(now), self._scheduler.handover(now))
                self._redis.post("decide", self._pool, "*", "report", report)

        self._redis.post("claim", self._pool, self._redis.lease_ms - TERM_SECONDS * 1000, on_answer=on_answer)

    def drop(self) -> None:
        for known in list(self._by_id.values()):
            self._forget(known)
        self.is_held, self._views, self._passed_over = False, {}, {}

    def views(self) -> Views:
        """Each server as the replica that thinks best of it sees it. The others' tickets leave it out."""
        best: dict[str, View] = {}
        for views in self._views.values():
            for url, view in views.items():
                best[url] = min(best.get(url, view), view, key=_rank)
        return best

    def send(self, decision: Decision) -> None:
        known, loop = self._by_ticket[decision.ticket], asyncio.get_running_loop()
        message: tuple[Any, ...]
        if isinstance(decision, Dispatch):
            known.slots = messages.slots_of(decision, self._scheduler.settings.servers.get(decision.server))
            # A dispatch is counted at once. An offer is counted when it is taken, so it can go to another.
            message = "dispatch" if known.ticket in self._fresh else "offer", known.id, known.slots
            if message[0] == "offer":
                loop.call_later(PATIENCE_SECONDS, self._pass_over, known, known.slots)
        elif isinstance(decision, Reclaim):
            known.reclaim, reclaims = decision, known.ticket.reclaims
            message = "reclaim", known.id, known.answers, reclaims, decision.cuts_stream, decision.cause
            loop.call_later(PATIENCE_SECONDS, self._choose_another_victim, known, decision)
        else:
            message = "refusal", known.id, decision.reason, known.ticket.waited_for
            self._forget(known)
        self._redis.post("decide", self._pool, known.replica, *message)

    def _hear(self, kind: str, news: Any) -> None:
        if kind == "lease":
            self._take_over(news)
        elif not self.is_held:
            return
        elif kind == "usage":
            self._scheduler.charge(news["org"], news["usage"], self._clock())
        else:
            for known in self._passed_over.pop(news["replica"], []):
                self._queue(known)
            (self._note if kind == "entry" else self._note_end)(news)
        if not self._has_news:
            # Once for all that arrives together, so that a ticket which is queued again keeps its place.
            self._has_news = True
            asyncio.get_running_loop().call_soon(self._decide)

    def _decide(self) -> None:
        self._has_news = False
        self._tick()
        self._fresh.clear()

    def _take_over(self, entries: list[Entry]) -> None:
        self.drop()
        if self.has_lapsed:  # Another scheduler has counted those seconds.
            self._scheduler.drain_slot_seconds(self._clock())
        logger.info("this replica now schedules the pool %s", self._pool)
        self.is_held, self._renewed_at = True, self._clock()
        if self.report:
            self._scheduler.restore(messages.read_report(self.report)[1], self._clock())
        for entry in sorted(entries, key=_order):
            self._note(entry)
        self._fresh.clear()

    def _note(self, entry: Entry) -> None:
        known, slots = self._by_id.get(entry["id"]), entry.get("slots_given")
        if "views" in entry:
            self._note_views(entry["id"], messages.views_of(entry))
        elif not slots:
            self._queue(self._replace(known, entry))
        else:
            if not known or known.slots != slots:
                known = self._replace(known, entry)
                self._scheduler.note_running(messages.dispatch_of(known.ticket, slots), self._clock())
            known.slots, known.is_taken, known.ticket.servers = slots, True, entry["servers"]
            if "prompt_was_read" in entry:
                self._scheduler.note_prompt_read(known.ticket)
            if answers := entry.get("answers"):
                known.answers, known.reclaim = answers, None
                self._scheduler.note_answer(known.ticket, entry["pausable"])

    def _note_end(self, entry: Entry) -> None:
        if known := self._by_id.get(entry["id"]):
            self._forget(known)
        elif entry["id"] in self._views:
            self._note_views(entry["id"], {})
            del self._views[entry["id"]]

    def _note_views(self, entry_id: str, views: Views) -> None:
        """Only a change makes the scheduler act, which it should not do while a replica is rejoining."""
        before, self._views[entry_id] = self.views(), views
        if self.views() != before:
            self._set_servers(self.views())

    def _replace(self, former: _Known | None, entry: Entry) -> _Known:
        known = _Known(entry["id"], entry["replica"], messages.ticket_of(entry))
        if former:
            self._forget(former)
            known.ticket.arrival = former.ticket.arrival
        else:
            self._fresh.add(known.ticket)
        self._by_id[known.id] = self._by_ticket[known.ticket] = known
        return known

    def _queue(self, known: _Known) -> None:
        if known.ticket in self._by_ticket and not self._scheduler.note_waiting(known.ticket, self._clock()):
            self.send(Refusal(known.ticket, Reason.NO_SERVER))

    def _forget(self, known: _Known) -> None:
        del self._by_id[known.id], self._by_ticket[known.ticket]
        self._scheduler.note_gone(known.ticket, self._clock())

    def _pass_over(self, late: _Known, offer: Slots) -> None:
        """If the offer is still open, none of that replica's waiters has a turn until it speaks."""
        if late.ticket in self._by_ticket and late.slots is offer and not late.is_taken:
            logger.warning("the pool %s passes over a replica that did not take its slot", self._pool)
            its_own = (known for known in self._by_id.values() if known.replica == late.replica)
            waiters = [known for known in its_own if not known.is_taken]
            for known in waiters:
                self._scheduler.note_gone(known.ticket, self._clock())
                known.slots = None
            self._passed_over[late.replica] = waiters
            self._tick()

    def _choose_another_victim(self, victim: _Known, reclaim: Reclaim) -> None:
        if victim.ticket in self._by_ticket and victim.reclaim is reclaim:
            self._scheduler.note_answer(victim.ticket)
            self._tick()


def _order(entry: Entry) -> tuple[bool, int, int]:
    """Views first, since tickets need servers. Tickets that came in one millisecond go by their numbers."""
    is_ticket = "views" not in entry
    return is_ticket, entry["at"], int(entry["id"].rpartition("/")[2]) if is_ticket else 0


def _rank(view: View) -> tuple[float, ...]:
    """A replica may not yet have read that a failing server is draining, or have measured or probed it."""
    limit, capacity = view.max_active or math.inf, view.capacity or math.inf
    return _BEST_FIRST.index(view.state), not view.draining, limit, not view.keeps_probe_slot, capacity
