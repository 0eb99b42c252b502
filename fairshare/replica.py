"""The scheduler of one replica among several. It is told of every replica's tickets, and acts on its own.

Each replica runs the same rules on the same tickets, so they agree on who is next and who makes way. When
it is a remote ticket's turn, its slots are left free, and the ticket is listed in `expected`. A Reclaim
or a Refusal of a remote ticket is likewise only what its replica is expected to do.

Replicas can still decide at the same moment. So a Dispatch stands only once an arbiter has checked its
`limits` against the true counts: then `confirm` it, or else `undo` it.

The `note_` methods take news and decide nothing. Call `tick` after them.
"""

from dataclasses import dataclass
from typing import NamedTuple

from fairshare.scheduler import Decision, Dispatch, Scheduler, Settings, Ticket


@dataclass(eq=False, slots=True, kw_only=True)
class RemoteTicket(Ticket):
    replica: str


class Limits(NamedTuple):
    """What the counts may reach with one dispatch."""

    max_active: int | None
    # For the organisation's within-share slots, unless it borrows.
    within_share: int
    # If it does, for all the slots on the servers in service.
    borrowing: int
    in_service: list[str]


class ReplicaScheduler(Scheduler):
    def __init__(self, settings: Settings, now: float) -> None:
        self.expected: list[RemoteTicket] = []
        super().__init__(settings, now)

    def tick(self, now: float) -> list[Decision]:
        """Remote tickets start like any other, so that what follows takes them into account, and are then
        put back. Between calls, only what their replicas have reported counts."""
        claims = [(ticket, server, ticket in self._claims.covered) for ticket, server in self._claims]
        decisions: list[Decision] = []
        self.expected = []
        for decision in super().tick(now):
            if isinstance(decision, Dispatch) and isinstance(decision.ticket, RemoteTicket):
                self.expected.append(decision.ticket)
            else:
                decisions.append(decision)
        for expected in reversed(self.expected):
            self.undo(expected, now)
        for ticket, server, covered in claims:
            if ticket in self.expected:
                self._queue.remove(ticket)
                self._claims.add(ticket, server, covered)
        return decisions

    def limits(self, dispatch: Dispatch) -> Limits:
        org = dispatch.ticket.org
        # Whether a wide request may cross the reservation has been decided here. It may not cross further.
        crossed = self._holdings.within_share[org] if dispatch.slots > 1 else 0
        return Limits(
            self.settings.servers[dispatch.server],
            max(self.reserved(org), crossed),
            self._servers.limit_for(dispatch.slots),
            self._servers.in_service(),
        )

    def confirm(self, dispatch: Dispatch) -> None:
        """Makes it the newest start, as it is for the replicas that hear of it now."""
        self._turns.take(dispatch.ticket)
        self._queue.rerank(dispatch.ticket)
        self._reclaimer.make_newest(dispatch)

    def is_waiting(self, ticket: Ticket) -> bool:
        return ticket in self._backlog.tickets

    def reserved(self, org: str) -> int:
        return self._shares.reserved.get(org, 0)

    def usage(self, now: float) -> dict[str, float]:
        return self._shares.usage.totals(now)

    def note_waiting(self, ticket: RemoteTicket, now: float) -> None:
        """It is left out if none of its servers is in service here."""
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
