"""Each organisation's quota, its rank among borrowers, and whether a request is within its share."""

from collections.abc import Mapping
from enum import IntEnum

from fairshare import fairtree
from fairshare.debts import Debts
from fairshare.held_slots import HeldSlots
from fairshare.kept_slots import KeptSlots
from fairshare.reservations import quotas, reservations
from fairshare.settings import Settings
from fairshare.slot_time import SlotTime
from fairshare.usage import DecayedUsage

# In the order of service, a debt of one slot for this long weighs as much as a slot that is held.
REPAY_SECONDS = 1.0
# An organisation saves room for a ticket that cannot run until it is owed its quota for this long.
SAVING_SECONDS = 10.0


class ShareStatus(IntEnum):
    """How a request compares with its organisation's share."""

    # The request fits the quota, counting every slot that the organisation holds. Or it would cross the
    # quota, which is allowed because the organisation is in no debt.
    OWED = 0
    # The request fits the reservation, if only because borrowed slots are not counted. It waits with the
    # borrowers, but runs as an owner. Otherwise an organisation with many clients would stay above its
    # reservation, and all its requests would run as borrowers.
    WITHIN = 1
    BORROWING = 2


class Shares:
    def __init__(
        self, held_slots: HeldSlots, kept: KeptSlots, waiting: Mapping[str, int], half_life: float
    ) -> None:
        self._held_slots, self._kept = held_slots, kept
        self.slot_time = SlotTime()
        self.debts = Debts(held_slots, waiting)
        self.usage = DecayedUsage(half_life)
        self.quotas: dict[str, float] = {}
        self.reserved: dict[str, int] = {}
        self._shares: dict[str, float] = {}
        # All usage fades at one rate, so ranks change only with a charge or with the shares.
        self._ranks: dict[str, int] = {}

    def configure(self, settings: Settings, capacity: int, now: float) -> None:
        self.quotas = {org: float(quota) for org, quota in quotas(settings.shares, capacity).items()}
        self.reserved = reservations(settings.shares, capacity)
        full = reservations(settings.shares, settings.capacity if settings.servers else 0)
        self.slot_time.configure(self.quotas, self.reserved, full, capacity, now)
        self.debts.advance(now)
        self.debts.configure(self.quotas, capacity)
        self.usage.set_half_life(settings.half_life, now)
        self._shares = {org: float(share) for org, share in settings.shares.items()}
        self._ranks = {}

    def charge(self, org: str, amount: float, now: float) -> None:
        self.usage.charge(org, amount, now)
        self._ranks = {}

    def levels(self, now: float) -> dict[str, float]:
        return fairtree.levels(self._shares, self.usage.totals(now))

    def rank(self, org: str, now: float) -> int:
        if org not in self._ranks:
            self._ranks = fairtree.ranks(dict.fromkeys([*self._ranks, org], 0.0) | self.levels(now))
        return self._ranks[org]

    def committed(self, org: str) -> int:
        """The slots that the organisation holds, and those that servers are keeping for it."""
        return self._held_slots.of(org) + self._kept.by_path.get((org,), 0)

    def beyond_reservation(self, org: str) -> int:
        return self.committed(org) - self.reserved.get(org, 0)

    def status(self, org: str, slots: int) -> ShareStatus:
        quota, committed = self.quotas.get(org, 0), self.committed(org)
        if committed + slots <= quota:
            return ShareStatus.OWED
        reserved, debt = self.reserved.get(org, 0), self.debts.of(org)
        within = self._held_slots.within_share[org] + self._kept.by_path[org,]
        # A part of a slot beyond the reservation has to be earned by waiting, as it cannot be reclaimed.
        if committed < quota and (debt < 0 or (debt == 0 and within < reserved)):
            return ShareStatus.OWED
        return ShareStatus.WITHIN if within + slots <= reserved else ShareStatus.BORROWING

    def fullness(self, org: str, slots: int) -> float:
        """How much of its quota the organisation has, counting its debt, and a request that would cross it.

        A fraction, since a large organisation would always go first if missing slots were counted.
        """
        quota, committed = self.quotas[org], self.committed(org)
        crossing = slots if committed + slots > quota else 0
        return (committed + crossing + self.debts.of(org) / REPAY_SECONDS) / quota

    def is_being_repaid(self, org: str) -> bool:
        """Whether its credit puts it ahead of the other borrowers."""
        quota, credit = self.quotas.get(org, 0), -self.debts.of(org)
        return credit > 0 and quota > 0 and self.committed(org) < quota + credit / REPAY_SECONDS

    def is_worth_saving(self, org: str, slots: int) -> bool:
        """Whether the organisation has a claim that is too small for this many slots, and can let it wait."""
        quota, committed, credit = self.quotas.get(org, 0), self.committed(org), -self.debts.of(org)
        has_claim = committed < quota or credit > 0
        return has_claim and committed + slots > quota and credit < quota * SAVING_SECONDS
