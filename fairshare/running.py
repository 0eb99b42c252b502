"""The running attempts: which can be taken back, and at what loss."""

from dataclasses import dataclass
from enum import Enum, auto

from fairshare.counts import Counts
from fairshare.settings import Settings
from fairshare.tickets import Dispatch, Ticket, TreePath

# Typical of one sequence on a GPU. They only serve to compare victims.
PREFILL_TOKENS_PER_SECOND = 2000
OUTPUT_TOKENS_PER_SECOND = 40


class Stage(Enum):
    # Its client has none of the answer, so it can start again.
    UNANSWERED = auto()
    PAUSABLE = auto()
    # Stopping it would end its answer in an error.
    ANSWERING = auto()


@dataclass(eq=False, slots=True)
class Attempt:
    dispatch: Dispatch
    began: float
    stage: Stage
    # It was told to stop, and has not yet.
    is_stopping: bool = False

    def can_give_way(self, settings: Settings) -> bool:
        return self.stage is not Stage.ANSWERING and not self.dispatch.ticket.has_paused_enough(settings)

    def can_be_cut(self, settings: Settings) -> bool:
        is_borrowed_stream = self.dispatch.borrowed and self.dispatch.ticket.streams
        return settings.reclaim_streams and is_borrowed_stream and self.stage is Stage.ANSWERING

    def loss(self, now: float) -> float:
        """The slot-seconds of work that would be done again if it were stopped now."""
        seconds = now - self.began
        if self.stage is Stage.PAUSABLE:
            tokens = self.dispatch.ticket.prompt_tokens + seconds * OUTPUT_TOKENS_PER_SECOND
            seconds = tokens / PREFILL_TOKENS_PER_SECOND
        return seconds * self.dispatch.slots


class RunningAttempts:
    def __init__(self) -> None:
        # The oldest first.
        self.by_ticket: dict[Ticket, Attempt] = {}
        self.batch_count = 0
        self.stopping_on_server: Counts[str] = Counts()
        self.stopping_by_path: Counts[TreePath] = Counts()
        self._reclaimable: tuple[Settings, int] | None = None

    def add(self, attempt: Attempt) -> None:
        ticket = attempt.dispatch.ticket
        self.by_ticket[ticket], self._reclaimable = attempt, None
        self.batch_count += ticket.batch

    def remove(self, ticket: Ticket) -> Dispatch:
        attempt, self._reclaimable = self.by_ticket.pop(ticket), None
        self.batch_count -= ticket.batch
        if attempt.is_stopping:
            self.set_stopping(attempt, False)
        return attempt.dispatch

    def set_stage(self, attempt: Attempt, stage: Stage) -> None:
        attempt.stage, self._reclaimable = stage, None

    def set_stopping(self, attempt: Attempt, is_stopping: bool) -> None:
        attempt.is_stopping, dispatch = is_stopping, attempt.dispatch
        slots = dispatch.slots if is_stopping else -dispatch.slots
        self.stopping_on_server.add(dispatch.server, slots)
        for path in dispatch.ticket.paths:
            self.stopping_by_path.add(path, slots)

    def on(self, server: str) -> list[Attempt]:
        """The newest first."""
        return [attempt for attempt in reversed(self.by_ticket.values()) if attempt.dispatch.server == server]

    def reclaimable_slots(self, settings: Settings) -> int:
        """The slots of borrowers that can be taken back now, and are expected to stay so."""
        if self._reclaimable is None or self._reclaimable[0] is not settings:
            slots = sum(
                attempt.dispatch.slots
                for ticket, attempt in self.by_ticket.items()
                if attempt.dispatch.borrowed
                and ticket.stays_reclaimable(settings)
                and (attempt.can_give_way(settings) or attempt.can_be_cut(settings))
            )
            self._reclaimable = settings, slots
        return self._reclaimable[1]
