"""The slot time that organisations owe each other.

Whole slots cannot be divided by every share, and a wide request takes many at once. So an organisation that
holds more than its part while another waits for its own runs into debt, and the other gains credit.
Debts and credits add up to zero, so using what nobody else wants costs nothing.
"""

import math
from collections.abc import Mapping

from fairshare.held_slots import HeldSlots

# A debt or a credit is at most the organisation's quota, or the slots of its widest request, for this long.
LONGEST_SECONDS = 300.0
# The time constant with which credit fades while its organisation runs all that it asks for.
FADE_SECONDS = 30.0
NEGLIGIBLE_SLOT_SECONDS = 0.01


class Debts:
    def __init__(self, held_slots: HeldSlots, waiting: Mapping[str, int]) -> None:
        self._held_slots, self._waiting = held_slots, waiting
        # In slot-seconds. A credit is negative.
        self.by_org: dict[str, float] = {}
        self._quotas: Mapping[str, float] = {}
        self._capacity, self._since = 0, 0.0

    def configure(self, quotas: Mapping[str, float], capacity: int) -> None:
        self._quotas, self._capacity = quotas, capacity

    def of(self, org: str) -> float:
        return self.by_org.get(org, 0.0)

    def advance(self, now: float) -> None:
        """Call this before the slots held or waited for change."""
        elapsed, self._since = now - self._since, now
        if elapsed <= 0 or not (self._waiting or self.by_org) or not self._capacity:
            return
        held = self._held_slots.by_org
        # Slots that idle for a wide request are everybody's loss, and overcommitted ones everybody's gain.
        busy = sum(held.values()) / self._capacity
        debts, owing, owed = {}, 0.0, 0.0
        for org in {**held, **self._waiting, **self.by_org}:
            if debt := self._after(org, elapsed, busy):
                debts[org] = debt
                owing, owed = (owing + debt, owed) if debt > 0 else (owing, owed - debt)
        matched = min(owing, owed)
        self.by_org = {
            org: debt * matched / (owing if debt > 0 else owed) for org, debt in debts.items() if matched
        }

    def restore(self, debts: Mapping[str, float], now: float) -> None:
        self.by_org, self._since = dict(debts), now

    def _after(self, org: str, elapsed: float, busy: float) -> float:
        quota, before = self._quotas.get(org, 0.0), self.by_org.get(org, 0.0)
        held, waiting = self._held_slots.by_org.get(org, 0), self._waiting.get(org, 0)
        debt = before + (held - quota * busy) * elapsed
        # Leaving slots to others repays a debt, but only waiting for them earns credit.
        debt = max(debt, min(before, 0) - waiting * elapsed)
        if debt < 0 and not waiting:
            debt *= math.exp(-elapsed / FADE_SECONDS)
            if not held or debt > -NEGLIGIBLE_SLOT_SECONDS:
                return 0.0
        most = max(quota, self._held_slots.widest.get((org,), 1)) * LONGEST_SECONDS
        return max(-most, min(max(most, before), debt))
