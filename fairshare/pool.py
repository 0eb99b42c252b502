"""One pool's reservations, what each organisation holds of it, and the priority that follows."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from fairshare import fairtree, priority
from fairshare.apportion import Share, reservations
from fairshare.usage import DecayedUsage


class Holding(NamedTuple):
    org: str
    slots: int
    borrowed: bool
    priority: int


class PoolShares:
    def __init__(self, shares: Mapping[str, Share], capacity: int, half_life: float) -> None:
        self.reserved = reservations(shares, capacity)
        self.usage = DecayedUsage(half_life)
        self.within: Counter[str] = Counter()
        self.borrowed: Counter[str] = Counter()
        self._shares = {org: float(share) for org, share in shares.items()}

    def take(self, org: str, slots: int, batch: bool, now: float) -> Holding:
        # Only within-share slots count here. Were borrowed ones counted, an organisation with
        # many clients would never drop below its reservation again, and would borrow everything.
        if self.within[org] + slots <= self.reserved.get(org, 0):
            self.within[org] += slots
            return Holding(org, slots, False, priority.within_share(batch))
        self.borrowed[org] += slots
        rank = fairtree.ranks({org: 0.0} | self.levels(now))[org]
        return Holding(org, slots, True, priority.borrowing(rank, batch))

    def release(self, holding: Holding) -> None:
        (self.borrowed if holding.borrowed else self.within)[holding.org] -= holding.slots

    def levels(self, now: float) -> dict[str, float]:
        return fairtree.levels(self._shares, self.usage.totals(now))
