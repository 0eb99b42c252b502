"""Each organisation's reservation, its rank among borrowers, and whether a request is within its share."""

from enum import IntEnum

from fairshare import fairtree
from fairshare.held_slots import HeldSlots
from fairshare.kept_slots import KeptSlots
from fairshare.reservations import reservations
from fairshare.settings import Settings
from fairshare.slot_time import SlotTime
from fairshare.usage import DecayedUsage

# If an organisation holds exactly its reservation, its moving average may stay just above that for ever.
# Without this margin, its requests for one slot would then keep out its requests for several.
AVERAGE_MARGIN = 1.01


class ShareStatus(IntEnum):
    """How a request compares with its organisation's reservation. A lower value is served sooner."""

    # The request needs several slots and would pass the reservation, which is allowed because the
    # organisation has held less than its reservation on average.
    CROSSING = 0
    # The request fits the reservation, counting every slot that the organisation holds.
    OWED = 1
    # The request fits the reservation only if borrowed slots are not counted. It waits with the borrowers,
    # but runs as an owner. Otherwise an organisation with many clients would stay above its reservation,
    # and all its requests would run as borrowers.
    WITHIN = 2
    BORROWING = 3


class Shares:
    def __init__(self, held_slots: HeldSlots, kept: KeptSlots, half_life: float) -> None:
        self._held_slots, self._kept = held_slots, kept
        self.slot_time = SlotTime()
        self.usage = DecayedUsage(half_life)
        self.reserved: dict[str, int] = {}
        self._shares: dict[str, float] = {}
        # All usage fades at one rate, so ranks change only with a charge or with the shares.
        self._ranks: dict[str, int] = {}

    def configure(self, settings: Settings, capacity: int, now: float) -> None:
        self.reserved = reservations(settings.shares, capacity)
        full = reservations(settings.shares, settings.capacity if settings.servers else 0)
        self.slot_time.configure(self.reserved, full, capacity, now)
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
        return self._held_slots.of(org) + self._kept.by_org[org]

    def status(self, org: str, slots: int, now: float) -> ShareStatus:
        reserved, committed = self.reserved.get(org, 0), self.committed(org)
        if committed + slots <= reserved:
            return ShareStatus.OWED
        within = self._held_slots.within_share[org] + self._kept.by_org[org]
        crosses = slots > 1 and within < reserved
        if crosses and self.slot_time.average(org, now) < reserved * AVERAGE_MARGIN:
            return ShareStatus.CROSSING if committed < reserved else ShareStatus.WITHIN
        return ShareStatus.WITHIN if within + slots <= reserved else ShareStatus.BORROWING

    def may_cross_at(self, org: str) -> float:
        """When the organisation's average will be low enough for a request to be CROSSING."""
        # A millisecond late, so that rounding cannot leave the average on the wrong side.
        return self.slot_time.average_falls_to(org, self.reserved.get(org, 0) * AVERAGE_MARGIN) + 1e-3
