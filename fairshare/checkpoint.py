"""What a new scheduler cannot learn from the tickets that wait and run."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Checkpoint(NamedTuple):
    # The organisations, teams and people that were served last, in that order.
    turns: Sequence[Sequence[str]]
    # By organisation: the moving average of the slots that it holds, and its decayed usage.
    averages: Mapping[str, float]
    usage: Mapping[str, float]
