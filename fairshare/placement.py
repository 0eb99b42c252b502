"""Who goes next, and to which server. It only chooses; the scheduler acts."""

from dataclasses import dataclass
from typing import NamedTuple

from fairshare.claims import Claims
from fairshare.holdings import Tally, Turns
from fairshare.queue import Queue
from fairshare.ranking import Key
from fairshare.servers import Servers
from fairshare.shares import Shares, Standing
from fairshare.tickets import Need, Ticket


class Move(NamedTuple):
    ticket: Ticket
    server: str
    standing: Standing
    # If not, it is wide and the server starts keeping slots for it.
    fits: bool


@dataclass(frozen=True)
class Placement:
    queue: Queue
    servers: Servers
    shares: Shares
    claims: Claims
    turns: Turns

    def next_move(self, now: float) -> Move | None:
        if not self.servers.any_free():
            return None
        if move := self._met_claim():
            return move
        moves = [move for org in self.queue.orgs() if (move := self._choice_of(org, now))]
        if len(moves) < 2:
            return moves[0] if moves else None
        return min(moves, key=lambda move: self.turn(move.ticket.org, move.standing, now))

    def move(self, ticket: Ticket, now: float) -> Move | None:
        """What could be done for this ticket, were it its turn."""
        need = ticket.need
        standing = self.shares.standing(ticket.org, need.slots, now)
        if standing is Standing.BORROWING:
            awaits_own_slot = need.reclaimed_enough and self.shares.reserved.get(ticket.org)
            if awaits_own_slot or not self.servers.may_lend(need.slots):
                return None
        if (server := self._with_room(need)) is not None:
            return Move(ticket, server, standing, True)
        if need.slots > 1 and standing <= Standing.OWED:
            keepers = [name for name in need.servers if self.servers.is_up(name) and self._room(name) > 0]
            if keepers:
                return Move(ticket, max(keepers, key=self._room), standing, False)
        return None

    def turn(self, org: str, standing: Standing, now: float) -> Key:
        committed, reserved = self.shares.committed(org), self.shares.reserved.get(org, 0)
        if standing <= Standing.OWED:
            # Furthest below as a fraction. Counted in slots, a large owner would always be further
            # below than a small one when they compete for a part of the pool.
            return standing, committed / reserved, self.turns.last((org,))
        return Standing.BORROWING, self.shares.rank(org, now), committed - reserved, self.turns.last((org,))

    def _choice_of(self, org: str, now: float) -> Move | None:
        """Its first waiter that is owed a slot, or else its first that can run."""
        first = None
        for ticket in self.queue.heads(org):
            if move := self.move(ticket, now):
                if move.standing <= Standing.OWED:
                    return move
                first = first or move
        return first

    def _met_claim(self) -> Move | None:
        ahead: Tally[str] = Tally()
        for ticket, server in self.claims:
            if self.servers.free(server) - ahead[server] >= ticket.need.slots:
                return Move(ticket, server, Standing.OWED, True)
            if (other := self._with_room(ticket.need)) is not None:
                return Move(ticket, other, Standing.OWED, True)
            ahead.add(server, ticket.need.slots)
        return None

    def _room(self, server: str) -> float:
        return self.servers.free(server) - self.claims.on_server[server]

    def _with_room(self, need: Need) -> str | None:
        roomy = [name for name in need.servers if self._room(name) >= need.slots]
        if len(roomy) < 2:
            return roomy[0] if roomy else None
        return min(roomy, key=self.servers.load)
