"""Where an organisation stands: its reservation, whether a request is within it, and its rank."""

from enum import IntEnum

from fairshare import fairtree
from fairshare.apportion import reservations
from fairshare.claims import Claims
from fairshare.entitlement import Entitlements
from fairshare.holdings import Holdings
from fairshare.settings import Settings
from fairshare.usage import DecayedUsage

# An organisation that holds exactly its reservation has an average that nears it for ever, possibly
# from above. Without this margin its own narrow requests would then shut out its wide ones.
AVERAGE_MARGIN = 1.01


class Standing(IntEnum):
    # Wide, crossing the reservation, and the organisation has lately had less than that.
    CROSSING = 0
    # Fits the reservation beside all that the organisation holds.
    OWED = 1
    # Fits it beside the within-share slots alone: it has an owner's priority, but a borrower's turn.
    # Were borrowed slots counted for the priority, an organisation with many clients would never
    # drop below its reservation again, and would borrow everything.
    WITHIN = 2
    BORROWING = 3


class Shares:
    def __init__(self, holdings: Holdings, claims: Claims, half_life: float) -> None:
        self._holdings, self._claims = holdings, claims
        self.entitlements = Entitlements()
        self.usage = DecayedUsage(half_life)
        self.reserved: dict[str, int] = {}
        self._shares: dict[str, float] = {}
        # All usage fades at one rate, so ranks change only with a charge or with the shares.
        self._ranks: dict[str, int] = {}

    def configure(self, settings: Settings, capacity: int, now: float) -> None:
        self.reserved = reservations(settings.shares, capacity)
        self.entitlements.configure(self.reserved, capacity, now)
        self.usage.set_half_life(settings.half_life, now)
        self._shares = {org: float(share) for org, share in settings.shares.items()}
        self._ranks = {}

    def charge(self, org: str, amount: float, now: float) -> None:
        self.usage.charge(org, amount, now)
        self._ranks = {}

    def set_usage(self, org: str, amount: float, then: float) -> None:
        self.usage.set(org, amount, then)
        self._ranks = {}

    def levels(self, now: float) -> dict[str, float]:
        return fairtree.levels(self._shares, self.usage.totals(now))

    def rank(self, org: str, now: float) -> int:
        if org not in self._ranks:
            self._ranks = fairtree.ranks(dict.fromkeys([*self._ranks, org], 0.0) | self.levels(now))
        return self._ranks[org]

    def committed(self, org: str) -> int:
        """What it holds, and what servers are keeping for it."""
        return self._holdings.of(org) + self._claims.by_org[org]

    def standing(self, org: str, slots: int, now: float) -> Standing:
        reserved, committed = self.reserved.get(org, 0), self.committed(org)
        if committed + slots <= reserved:
            return Standing.OWED
        within = self._holdings.within_share[org] + self._claims.by_org[org]
        crosses = slots > 1 and within < reserved
        if crosses and self.entitlements.average(org, now) < reserved * AVERAGE_MARGIN:
            return Standing.CROSSING if committed < reserved else Standing.WITHIN
        return Standing.WITHIN if within + slots <= reserved else Standing.BORROWING

    def may_cross_at(self, org: str) -> float:
        # A moment late, so that rounding cannot leave the average on the wrong side.
        return self.entitlements.average_falls_to(org, self.reserved.get(org, 0) * AVERAGE_MARGIN) + 1e-3
