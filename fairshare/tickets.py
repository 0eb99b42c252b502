"""A request as the scheduler sees it, and what the scheduler can decide about it."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

# An organisation is (org,), a team (org, team) and a person (org, team, person).
Member = tuple[str, ...]


class Need(NamedTuple):
    """What a ticket waits for. Of one organisation's tickets with the same need, all can run or none."""

    servers: tuple[str, ...]
    slots: int
    reclaimed_enough: bool


@dataclass(eq=False, slots=True, kw_only=True)
class Ticket:
    """One request, through all its attempts. Hashed by identity."""

    org: str
    team: str
    person: str
    servers: Collection[str]
    slots: int = 1
    batch: bool = False
    # The bytes that it occupies while it waits.
    size: int = 0
    streams: bool = False
    # Those that it is expected to use. No rule depends on them.
    tokens: int = 0
    # Used only when none of its other servers is in service. Change it between attempts.
    avoid: Collection[str] = ()

    # The rest is the scheduler's to write.
    lineage: tuple[Member, Member, Member] = field(init=False, repr=False)
    need: Need = field(init=False, default=Need((), 0, False))
    arrival: int = field(init=False, default=0)
    queued_at: float = field(init=False, default=0.0)
    attempts: int = field(init=False, default=0)
    reclaims: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        if self.slots < 1:
            raise ValueError(f"a ticket needs at least one slot, not {self.slots}")
        self.lineage = (self.org,), (self.org, self.team), (self.org, self.team, self.person)


@dataclass(eq=False, slots=True)
class Dispatch:
    """Run it. `slots` is what it holds: the ticket's, capped at what one server has."""

    ticket: Ticket
    server: str
    slots: int
    priority: int
    borrowed: bool
    # It is the one request that a server on trial gets.
    trial: bool


@dataclass(frozen=True, slots=True)
class Reclaim:
    """Cancel this running borrower. With `mid_answer` its stream ends in an error; otherwise requeue it."""

    ticket: Ticket
    mid_answer: bool


class Reason(StrEnum):
    SHED = "shed"
    TIMEOUT = "timeout"
    NO_SERVER = "no_server"
    # Never the scheduler's own: the replica cannot reach the counts that it shares with the others.
    CUT_OFF = "cut_off"


@dataclass(frozen=True, slots=True)
class Refusal:
    """It has left the queue without running."""

    ticket: Ticket
    reason: Reason


Decision = Dispatch | Reclaim | Refusal
