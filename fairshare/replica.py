"""The scheduler of one replica among several. It knows every replica's tickets, and acts only on its own.

Each replica runs the same rules on the same tickets, so they agree on who is next and who is reclaimed.
When it is a remote ticket's turn, its slots are left free and the ticket is listed in `expected`. A Reclaim
or a Refusal of a remote ticket only predicts what that ticket's replica will do.

Two replicas can still decide at the same moment. So the caller must check each Dispatch's `limits` against
the counts that all replicas share, and then `confirm` it or `undo` it.

The `note_` methods record what another replica reported, and decide nothing. Call `tick` after them.
"""

from dataclasses import dataclass
from typing import NamedTuple

from fairshare.scheduler import Scheduler
from fairshare.settings import Settings
from fairshare.tickets import Decision, Dispatch, Ticket


@dataclass(eq=False, slots=True, kw_only=True)
class RemoteTicket(Ticket):
    replica: str


class DispatchLimits(NamedTuple):
    """The most that the shared counts of slots may be once a dispatch is added to them."""

    # For the slots on the dispatch's server.
    max_active: int | None
    # For the organisation's within-share slots. Applies to a dispatch that does not borrow.
    within_share: int
    # For all the slots on the servers in `in_service`. Applies to a dispatch that borrows.
    borrowing: int
    in_service: list[str]


class ReplicaScheduler(Scheduler):
    def __init__(self, settings: Settings, now: float) -> None:
        self.expected: list[RemoteTicket] = []
        super().__init__(settings, now)

    def tick(self, now: float) -> list[Decision]:
        """Dispatches remote tickets too, so that later decisions in this call allow for them, and then
        undoes that. A remote ticket counts as running only once its replica has reported it."""
        kept = [(ticket, server, ticket in self._kept.with_reclaim) for ticket, server in self._kept]
        decisions: list[Decision] = []
        self.expected = []
        for decision in super().tick(now):
            if isinstance(decision, Dispatch) and isinstance(decision.ticket, RemoteTicket):
                self.expected.append(decision.ticket)
            else:
                decisions.append(decision)
        for expected in reversed(self.expected):
            self.undo(expected, now)
        for ticket, server, with_reclaim in kept:
            if ticket in self.expected:
                self._queue.remove(ticket)
                self._kept.add(ticket, server, with_reclaim)
        return decisions

    def limits(self, dispatch: Dispatch) -> DispatchLimits:
        org = dispatch.ticket.org
        # A request for several slots may have been let past the reservation; the limit is then that total.
        crossed = self._held_slots.within_share[org] if dispatch.slots > 1 else 0
        return DispatchLimits(
            self.settings.servers[dispatch.server],
            max(self.reserved(org), crossed),
            self._servers.limit_for(dispatch.slots),
            self._servers.in_service(),
        )

    def confirm(self, dispatch: Dispatch) -> None:
        """Counts the dispatch as starting now, since that is when the other replicas hear of it."""
        self._turns.take(dispatch.ticket)
        self._queue.reorder(dispatch.ticket)
        self._reclaimer.make_newest(dispatch)

    def is_waiting(self, ticket: Ticket) -> bool:
        return ticket in self._waiters.tickets

    def reserved(self, org: str) -> int:
        return self._shares.reserved.get(org, 0)

    def usage(self, now: float) -> dict[str, float]:
        return self._shares.usage.totals(now)

    def note_waiting(self, ticket: RemoteTicket, now: float) -> None:
        """The ticket is ignored if this replica has none of its servers in service."""
        ticket.arrival = ticket.arrival or next(self._arrivals)
        ticket.queued_at, ticket.need = now, self._servers.need(ticket)
        if ticket.need.servers:
            self._enqueue(ticket, now)

    def note_running(self, dispatch: Dispatch, now: float) -> None:
        self._run(dispatch, now)

    def note_answer(self, ticket: RemoteTicket) -> None:
        if dispatch := self._running.get(ticket):
            self._reclaimer.answer_began(dispatch)

    def note_gone(self, ticket: RemoteTicket, now: float) -> None:
        self._withdraw(ticket, now)

    def note_usage(self, org: str, amount: float, then: float) -> None:
        self._shares.set_usage(org, amount, then)
