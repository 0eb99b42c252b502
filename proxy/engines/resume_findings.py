"""What the probe of resuming found on one server."""

import enum
from collections.abc import Hashable
from dataclasses import dataclass


class Outcome(enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    # Nothing went wrong, and nothing was proved. It is tried again.
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class ResumeFinding:
    outcome: Outcome
    # Why it did not pass.
    reason: str = ""
    # Equal on two servers that would read the same checkpoint alike.
    likeness: Hashable = None
