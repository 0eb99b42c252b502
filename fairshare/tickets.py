"""A request as the scheduler sees it, and what the scheduler can decide about it."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from fairshare.settings import Settings

# A place in the tree of accounts: an organisation is (org,), a team (org, team), and a person
# (org, team, person).
TreePath = tuple[str, ...]

# After this many reclaims, a request that starts again each time stops borrowing, unless its organisation has
# no reservation.
MAX_RECLAIMS = 2


class SlotNeed(NamedTuple):
    """What a ticket waits for. Of one organisation's tickets with the same need, all can run or none."""

    servers: tuple[str, ...]
    slots: int
    # The ticket has been reclaimed `MAX_RECLAIMS` times.
    at_reclaim_limit: bool = False
    batch: bool = False
    paused: bool = False
    # It could not be taken back, so `reclaimable_slots` are not lent to it.
    may_hold_on: bool = False


@dataclass(eq=False, slots=True, kw_only=True)
class Ticket:
    """One request, through all its attempts. Hashed by identity."""

    org: str
    team: str
    person: str
    servers: Collection[str]
    slots: int = 1
    batch: bool = False
    # A line of a batch, for which no client waits. It gives way without end, and is never shed.
    is_line: bool = False
    # The bytes of the request's body, which count against `queue_bytes`.
    size: int = 0
    streams: bool = False
    # Estimated tokens, for metrics only.
    tokens: int = 0
    # Servers to use only if no other is in service. Change this only between attempts.
    avoid: Collection[str] = ()
    # Its fields allow a pause. Whether an attempt can really be paused is told by `answer_began`.
    resumable: bool = False
    # An estimate, which tells how much work a pause would lose.
    prompt_tokens: int = 0
    # Its answer has begun, and the next attempt goes on from there. Change this only between attempts.
    paused: bool = False
    # The key of its conversation, and then any that the conversation may have had before.
    conversation: Sequence[str] = ()
    # The servers on which it can be pinned to an engine slot, with how many each has, and its scope.
    engine_slots: Mapping[str, int] = field(default_factory=dict)
    cache_scope: str = ""
    # False if it needs only the tokenizer, and so touches no cache.
    computes: bool = True

    # Only the scheduler writes the fields below.
    paths: tuple[TreePath, TreePath, TreePath] = field(init=False, repr=False)
    need: SlotNeed = field(init=False, default=SlotNeed((), 0))
    arrival: int = field(init=False, default=0)
    queued_at: float = field(init=False, default=0.0)
    attempts: int = field(init=False, default=0)
    reclaims: int = field(init=False, default=0)
    # All its waits while `paused`, added up at each dispatch.
    paused_seconds: float = field(init=False, default=0.0)
    last_server: str = field(init=False, default="")
    # A `WaitCause`, once it has had to wait.
    waited_for: str = field(init=False, default="")

    def __post_init__(self) -> None:
        if self.slots < 1:
            raise ValueError(f"a ticket needs at least one slot, not {self.slots}")
        self.paths = (self.org,), (self.org, self.team), (self.org, self.team, self.person)

    def start_waiting(self, now: float) -> None:
        # A ticket whose organisation has no reservation can be reclaimed without end, so its timeout
        # stops being renewed.
        if self.paused or self.reclaims <= MAX_RECLAIMS or not self.queued_at:
            self.queued_at = now

    def has_paused_enough(self, settings: Settings) -> bool:
        return self.paused and not self.is_line and self.paused_seconds >= settings.max_pause

    def longest_wait(self, settings: Settings) -> float:
        if not self.paused:
            return settings.timeout(self.batch)
        return math.inf if self.is_line else settings.max_pause + settings.timeout(self.batch)

    def stays_reclaimable(self, settings: Settings) -> bool:
        """As far as can be known before its answer begins."""
        return not self.streams or settings.reclaim_streams or (self.resumable and settings.pause_streams)


@dataclass(eq=False, slots=True)
class Dispatch:
    """The server, priority and slots for one attempt. `slots` is the ticket's, capped at one server's."""

    ticket: Ticket
    server: str
    slots: int
    priority: int
    borrowed: bool
    # True for the one request that a server on trial gets.
    trial: bool
    # The engine slot that it is pinned to, and whether that holds a prompt of its own scope.
    engine_slot: int | None = None
    may_reuse: bool = False


class ReclaimCause(StrEnum):
    # Another organisation wants its share back.
    OWNER = "owner"
    # Another team of its organisation, or another person of its team, holds nothing.
    SIBLING = "sibling"
    # It is in the batch class, and an interactive request waits.
    BATCH = "batch"
    # Its server is draining or has left the pool.
    MOVE = "move"


@dataclass(frozen=True, slots=True)
class Reclaim:
    """Stop this attempt. With `cuts_stream` its stream ends in an error; otherwise requeue it."""

    ticket: Ticket
    cuts_stream: bool
    cause: ReclaimCause = ReclaimCause.OWNER


class Reason(StrEnum):
    SHED = "shed"
    TIMEOUT = "timeout"
    NO_SERVER = "no_server"
    # Given by a gateway that has been told to stop.
    STOPPING = "stopping"


@dataclass(frozen=True, slots=True)
class Refusal:
    """The ticket has left the queue without running."""

    ticket: Ticket
    reason: Reason


Decision = Dispatch | Reclaim | Refusal
