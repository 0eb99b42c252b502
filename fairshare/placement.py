"""Chooses which waiting ticket goes next, and on which server. It changes nothing; the scheduler does."""

from dataclasses import dataclass
from typing import NamedTuple

from fairshare.counts import Counts
from fairshare.kept_slots import KeptSlots
from fairshare.org_queues import OrgQueues
from fairshare.servers import Servers
from fairshare.shares import Shares, ShareStatus
from fairshare.sorted_items import SortKey
from fairshare.tickets import SlotNeed, Ticket
from fairshare.turns import Turns


class Choice(NamedTuple):
    ticket: Ticket
    server: str
    status: ShareStatus
    # False when the ticket needs more slots than are free, so the server should start keeping them for it.
    fits: bool


@dataclass(frozen=True)
class Placement:
    queue: OrgQueues
    servers: Servers
    shares: Shares
    kept: KeptSlots
    turns: Turns

    def next_choice(self, now: float) -> Choice | None:
        if not self.servers.any_free():
            return None
        if choice := self._ready_with_kept_slots():
            return choice
        choices = [choice for org in self.queue.orgs() if (choice := self._choice_for_org(org, now))]
        if len(choices) < 2:
            return choices[0] if choices else None
        return min(choices, key=lambda choice: self.org_order(choice.ticket.org, choice.status, now))

    def choice_for(self, ticket: Ticket, now: float) -> Choice | None:
        """Where this ticket would go if it were its turn, or None if it would have to wait."""
        need = ticket.need
        status = self.shares.status(ticket.org, need.slots, now)
        if status is ShareStatus.BORROWING:
            awaits_own_slot = need.at_reclaim_limit and self.shares.reserved.get(ticket.org)
            if awaits_own_slot or not self.servers.may_lend(need.slots):
                return None
        if (server := self._with_room(need)) is not None:
            return Choice(ticket, server, status, True)
        if need.slots > 1 and status <= ShareStatus.OWED:
            candidates = [name for name in need.servers if self.servers.is_up(name) and self._room(name) > 0]
            if candidates:
                return Choice(ticket, max(candidates, key=self._room), status, False)
        return None

    def org_order(self, org: str, status: ShareStatus, now: float) -> SortKey:
        """Sorts the organisations that want a slot: the lowest goes first."""
        committed, reserved = self.shares.committed(org), self.shares.reserved.get(org, 0)
        last_turn = self.turns.last((org,))
        if status <= ShareStatus.OWED:
            # The smallest fraction of its reservation goes first. If missing slots were counted instead,
            # a large organisation would always go before a small one.
            return status, committed / reserved, last_turn
        return ShareStatus.BORROWING, self.shares.rank(org, now), committed - reserved, last_turn

    def _choice_for_org(self, org: str, now: float) -> Choice | None:
        """The organisation's first ticket that is owed a slot, or else its first that can run."""
        first = None
        for ticket in self.queue.heads(org):
            if choice := self.choice_for(ticket, now):
                if choice.status <= ShareStatus.OWED:
                    return choice
                first = first or choice
        return first

    def _ready_with_kept_slots(self) -> Choice | None:
        """The first ticket with kept slots that can now run, on their server or on another."""
        ahead: Counts[str] = Counts()
        for ticket, server in self.kept:
            if self.servers.free(server) - ahead[server] >= ticket.need.slots:
                return Choice(ticket, server, ShareStatus.OWED, True)
            if (other := self._with_room(ticket.need)) is not None:
                return Choice(ticket, other, ShareStatus.OWED, True)
            ahead.add(server, ticket.need.slots)
        return None

    def _room(self, server: str) -> float:
        return self.servers.free(server) - self.kept.on_server[server]

    def _with_room(self, need: SlotNeed) -> str | None:
        roomy = [name for name in need.servers if self._room(name) >= need.slots]
        if len(roomy) < 2:
            return roomy[0] if roomy else None
        return min(roomy, key=self.servers.load)
