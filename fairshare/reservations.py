"""Whole slots from fractional shares, by Hamilton's largest-remainder method."""

import math
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction

Share = Decimal | Fraction | float

# Shares are read as the nearest simple fraction, so that three times 0.333... is all of the pool.
MAX_DENOMINATOR = 10**9


def quotas(shares: Mapping[str, Share], capacity: int) -> dict[str, Fraction]:
    return {
        name: Fraction(share).limit_denominator(MAX_DENOMINATOR) * capacity for name, share in shares.items()
    }


def reservations(shares: Mapping[str, Share], capacity: int) -> dict[str, int]:
    """Each organisation gets floor(share * capacity) slots, and those with the largest remainders one more.

    Slots are handed out up to floor(sum of shares * capacity), so what nobody owns stays unreserved.
    Equal remainders go to the larger share, then by name, so that every replica agrees.
    """
    exact = quotas(shares, capacity)
    slots = {name: math.floor(quota) for name, quota in exact.items()}
    spare = min(capacity, math.floor(sum(exact.values()))) - sum(slots.values())
    by_remainder = sorted(exact, key=lambda name: (slots[name] - exact[name], -exact[name], name))
    for name in by_remainder[:spare]:
        slots[name] += 1
    return slots
