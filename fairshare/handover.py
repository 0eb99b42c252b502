"""What a new scheduler cannot learn from the tickets that wait and run."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fairshare.routes import Routed


class Handover(NamedTuple):
    # The organisations, teams and people that were served last, in that order.
    turns: Sequence[Sequence[str]]
    # By organisation: the slot-seconds that it owes, and its decayed usage.
    debts: Mapping[str, float]
    usage: Mapping[str, float]
    # Teams and people, each with the slot time by which it is ahead of its siblings.
    leads: Sequence[tuple[Sequence[str], float]] = ()
    routes: Routed = ()
