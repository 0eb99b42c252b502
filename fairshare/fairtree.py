"""Orders borrowers as Slurm's Fair Tree orders siblings: by level fairshare, LF = S / U.

S is an organisation's part of all shares and U its part of all usage. An LF above 1 means that it
has used less than its share. With a share and no usage LF is infinite; with no share it is always 0.
"""

import math
from collections.abc import Mapping

# Levels that agree to this many digits are a tie, so that rounding in the decay breaks none.
TIE_DIGITS = 12


def levels(shares: Mapping[str, float], usage: Mapping[str, float]) -> dict[str, float]:
    all_shares, all_usage = sum(shares.values()), sum(usage.values())

    def level(name: str) -> float:
        if not shares.get(name):
            return 0.0
        if not usage.get(name):
            return math.inf
        return shares[name] / all_shares * (all_usage / usage[name])

    return {name: level(name) for name in {**shares, **usage}}


def ranks(levels: Mapping[str, float]) -> dict[str, int]:
    """Dense ranks from 0, the most under-served first. Ties share a rank."""
    rounded = {name: float(f"{level:.{TIE_DIGITS}g}") for name, level in levels.items()}
    order = {level: rank for rank, level in enumerate(sorted(set(rounded.values()), reverse=True))}
    return {name: order[level] for name, level in rounded.items()}
