"""What a ticket waits for, so that a request's page can say it."""

from enum import StrEnum

from fairshare.held_slots import HeldSlots
from fairshare.servers import Servers
from fairshare.tickets import Ticket


class WaitCause(StrEnum):
    # Whose requests held more than half of the pool's busy slots.
    OWN = "own"
    TEAM = "team"
    ORG = "org"
    OTHERS = "others"
    # The pool had room, and the model's servers had none.
    SERVER = "server"
    # The pool and a server had room, which this ticket was not allowed to borrow.
    LIMIT = "limit"


def cause_of_wait(ticket: Ticket, servers: Servers, held_slots: HeldSlots) -> WaitCause:
    busy = sum(held_slots.on_server.values())
    if busy + ticket.need.slots <= servers.capacity or not ticket.need.servers:
        has_room = any(servers.free(name) >= ticket.need.slots for name in ticket.need.servers)
        return WaitCause.LIMIT if has_room else WaitCause.SERVER
    for cause, path in zip((WaitCause.OWN, WaitCause.TEAM, WaitCause.ORG), ticket.paths[::-1], strict=True):
        if held_slots.under(path) > busy / 2:
            return cause
    return WaitCause.OTHERS
