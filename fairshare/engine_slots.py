"""The numbered slots of servers that have no cache salt, and whose prompt each one holds.

Such an engine compares a prompt with whatever its slot last held. So a request may reuse the cache only if it
is pinned to a slot that holds a prompt of its own scope. A request that is not pinned roams: the engine may
put it in any slot, and may first fill that slot with anyone's prompt from its memory.
docs/explanation/routing.md has the reasons for each rule.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from fairshare.tickets import Decision, Dispatch, Reclaim, Ticket

# An attempt that was given up before the engine had read its prompt may still reach a slot for this long.
LATE_SECONDS = 60
# Until it has been idle for this long, another scope's slot is taken only as a last resort.
IDLE_SECONDS = 300


@dataclass(slots=True)
class _Slot:
    # The scope whose prompt it is known to hold, if any.
    scope: str = ""
    conversation: str = ""
    user: Ticket | None = None
    freed_at: float = 0.0
    # Whether it becomes its user's scope's once the engine has read the prompt.
    may_be_owned: bool = False
    # Until when an earlier attempt may still arrive, and its scope if that is only one.
    late_until: float = 0.0
    late_scope: str = ""


@dataclass(slots=True)
class _Server:
    slots: defaultdict[int, _Slot] = field(default_factory=lambda: defaultdict(_Slot))
    roaming: int = 0
    late_until: float = 0.0
    # The attempts that may reuse a slot, and are not yet known to be in it.
    on_their_way: set[Ticket] = field(default_factory=set)


class EngineSlots:
    def __init__(self) -> None:
        self._servers: defaultdict[str, _Server] = defaultdict(_Server)
        self._unread: set[Ticket] = set()
        # Roaming attempts that have their turn, but must not overtake one that is on its way to its slot.
        self.held_back: dict[Ticket, Dispatch] = {}

    def pin(self, dispatch: Dispatch, now: float) -> None:
        """Not beside a roaming attempt, which may be in the slot that it would then wait for."""
        ticket, server = dispatch.ticket, self._servers[dispatch.server]
        count = 0 if server.roaming else ticket.engine_slots.get(dispatch.server, 0)

        def order(number: int) -> tuple[int, float]:
            slot = server.slots[number]
            is_own = slot.scope == ticket.cache_scope
            if is_own and slot.conversation in ticket.conversation:
                return 0, -slot.freed_at
            if now < slot.late_until:
                # It may still be busy. And a sender whose requests keep failing spoils only this one.
                return 0 if slot.late_scope == ticket.cache_scope else 4, slot.freed_at
            is_spare = not slot.scope or now - slot.freed_at > IDLE_SECONDS
            return 1 if is_spare else 2 if is_own else 3, slot.freed_at

        if free := [number for number in range(count) if server.slots[number].user is None]:
            dispatch.engine_slot = min(free, key=order)
            dispatch.may_reuse = server.slots[dispatch.engine_slot].scope == ticket.cache_scope

    def started(self, dispatch: Dispatch, now: float) -> None:
        ticket, server = dispatch.ticket, self._servers[dispatch.server]
        if not ticket.computes:
            return
        self._unread.add(ticket)
        if dispatch.engine_slot is None:
            server.roaming += 1
            for slot in server.slots.values():
                slot.scope, slot.may_be_owned = "", False
            return
        slot = server.slots[dispatch.engine_slot]
        others_may_come = now < server.late_until or (
            now < slot.late_until and slot.late_scope != ticket.cache_scope
        )
        slot.may_be_owned = not (others_may_come or server.roaming or slot.user)
        slot.user, slot.conversation = ticket, next(iter(ticket.conversation), "")
        if not (slot.may_be_owned and slot.scope == ticket.cache_scope):
            slot.scope = ""
        if dispatch.may_reuse:
            server.on_their_way.add(ticket)

    def prompt_was_read(self, dispatch: Dispatch) -> None:
        """Only now has the prompt replaced what the slot held. A request that is refused leaves that."""
        ticket, server = dispatch.ticket, self._servers[dispatch.server]
        self._unread.discard(ticket)
        server.on_their_way.discard(ticket)
        slot = None if dispatch.engine_slot is None else server.slots[dispatch.engine_slot]
        if slot and slot.user is ticket and slot.may_be_owned:
            slot.scope = ticket.cache_scope

    def stopped(self, dispatch: Dispatch, now: float) -> None:
        ticket, server = dispatch.ticket, self._servers[dispatch.server]
        if not ticket.computes:
            return
        may_come_late = ticket in self._unread
        self._unread.discard(ticket)
        if dispatch.engine_slot is None:
            server.roaming -= 1
            if not self.held_back.pop(ticket, None) and may_come_late:
                server.late_until = now + LATE_SECONDS
            return
        server.on_their_way.discard(ticket)
        slot = server.slots[dispatch.engine_slot]
        if slot.user is ticket:
            slot.user, slot.freed_at = None, now
        if may_come_late:
            is_alone = now >= slot.late_until or slot.late_scope == ticket.cache_scope
            slot.late_until, slot.late_scope = now + LATE_SECONDS, ticket.cache_scope if is_alone else ""

    def holds_back(self, dispatch: Dispatch) -> bool:
        is_roaming = dispatch.engine_slot is None and dispatch.ticket.computes
        if is_held := is_roaming and bool(self._servers[dispatch.server].on_their_way):
            self.held_back[dispatch.ticket] = dispatch
        return is_held

    def let_go(self, decisions: list[Decision]) -> list[Dispatch]:
        """Also those that the decisions reclaim: a request has to hear of its slots to give them up."""
        reclaimed = {decision.ticket for decision in decisions if isinstance(decision, Reclaim)}
        return [
            self.held_back.pop(ticket)
            for ticket, dispatch in list(self.held_back.items())
            if ticket in reclaimed or not self._servers[dispatch.server].on_their_way
        ]

    def forget_owners(self) -> None:
        for server in self._servers.values():
            for slot in server.slots.values():
                slot.scope = ""

    def keep_only(self, in_use: set[str]) -> None:
        for name in self._servers.keys() - in_use:
            del self._servers[name]
