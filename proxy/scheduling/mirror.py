"""The other replicas' tickets in one pool, as Redis reports them, kept in this replica's scheduler."""

from collections import Counter
from collections.abc import Callable, Collection
from operator import itemgetter
from typing import Any

from fairshare.replica import RemoteTicket, ReplicaScheduler
from fairshare.tickets import Dispatch, Ticket

# A ticket as it is stored in Redis. Redis adds `replica` and `at`.
Entry = dict[str, Any]

_COPIED = ("org", "team", "person", "batch", "size", "streams", "tokens")


def entry_of(ticket: Ticket, **more: Any) -> Entry:
    """A running ticket's entry also gets `server`, `priority`, `borrowed` and perhaps `answered`."""
    return {name: getattr(ticket, name) for name in _COPIED} | {
        "servers": ticket.need.servers,
        "slots": ticket.need.slots,
        "attempts": ticket.attempts,
        "reclaims": ticket.reclaims,
        **more,
    }


class Mirror:
    def __init__(
        self, replica: str, scheduler: ReplicaScheduler, tokens: Counter[str], clock: Callable[[], float]
    ) -> None:
        self._replica, self._scheduler, self._clock = replica, scheduler, clock
        self._tokens_in_flight = tokens
        self._waiting: dict[str, RemoteTicket] = {}
        self._running: dict[str, RemoteTicket] = {}
        self._passed_over: set[str] = set()
        # From Redis's clock to ours. It is kept fixed, so that usage ranks alike on every replica.
        self._offset = 0.0

    def load(self, pool: dict[str, Any]) -> None:
        self._offset = self._clock() - pool["now"] / 1000
        for ticket_id in [*self._waiting, *self._running]:
            self._forget(ticket_id)
        for entry in sorted(pool["tickets"], key=itemgetter("at")):
            self.apply("ticket", entry)
        for usage in pool["usage"]:
            self.apply("usage", usage)

    def apply(self, kind: str, event: Any) -> bool:
        """Says whether anything changed: Redis reports this replica's own tickets too."""
        if kind == "usage":
            org, amount, at = event
            self._scheduler.note_usage(org, amount, at / 1000 + self._offset)
        elif kind == "ticket" and event["replica"] != self._replica:
            self._put(event)
        elif kind == "answer" and event in self._running:
            self._scheduler.note_answer(self._running[event])
        else:
            return kind == "gone" and self._forget(event) is not None
        return True

    def pass_over(self, replicas: Collection[str]) -> None:
        """Their waiters lose their turns until `restore`, or until they are heard from."""
        self._passed_over.update(replicas)
        for ticket in self._waiting.values():
            if ticket.replica in replicas:
                self._scheduler.note_gone(ticket, self._clock())

    def restore(self) -> None:
        """Also brings back those that this scheduler refused and their own did not."""
        self._passed_over.clear()
        for ticket in self._waiting.values():
            if not self._scheduler.is_waiting(ticket):
                self._scheduler.note_waiting(ticket, self._clock())

    def _put(self, entry: Entry) -> None:
        before = self._forget(entry["id"])
        ticket = RemoteTicket(**{name: entry[name] for name in (*_COPIED, "servers", "slots", "replica")})
        ticket.attempts, ticket.reclaims = entry["attempts"], entry["reclaims"]
        ticket.arrival = before.arrival if before else 0
        if "server" in entry:
            self._start(ticket, entry)
        else:
            self._waiting[entry["id"]] = ticket
            self._scheduler.note_waiting(ticket, self._clock())
        if ticket.replica in self._passed_over:
            self.restore()

    def _start(self, ticket: RemoteTicket, entry: Entry) -> None:
        self._running[entry["id"]] = ticket
        self._tokens_in_flight[ticket.org] += ticket.tokens
        dispatch = Dispatch(
            ticket, entry["server"], ticket.slots, entry["priority"], entry["borrowed"], False
        )
        self._scheduler.note_running(dispatch, self._clock())
        if entry.get("answered"):
            self._scheduler.note_answer(ticket)

    def _forget(self, ticket_id: str) -> RemoteTicket | None:
        if ticket := self._running.pop(ticket_id, None):
            self._tokens_in_flight[ticket.org] -= ticket.tokens
        if ticket := ticket or self._waiting.pop(ticket_id, None):
            self._scheduler.note_gone(ticket, self._clock())
        return ticket
