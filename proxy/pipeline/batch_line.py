"""What the pipeline asks of a request that is a line of a batch.

No client waits for a line. So what would end another request may only put it off, and its record goes to
the database with its result, and not to the spool.
"""

from enum import Enum, auto
from typing import Protocol

from budgets.ledger import Record


class LineState(Enum):
    # There is no work of an engine's that it would have to pay for.
    WAITING = auto()
    RUNNING = auto()
    PAUSED = auto()


class BatchLine(Protocol):
    # The pipeline keeps these three up to date. The last two outlast a try.
    state: LineState
    # How often its connection to an engine has broken, which it may itself have caused.
    crashes: int
    # Whether a top-up was refused, so that it now has to hold all that it can use.
    was_cut_short: bool

    def note_state(self, state: LineState) -> None: ...

    def is_put_off_by(self, ending: BaseException) -> bool:
        """Asked once for each try. One that is put off leaves no record, and costs nothing."""

    def keep(self, record: Record) -> None:
        """Takes the record, and counts its cost against the budgets."""
