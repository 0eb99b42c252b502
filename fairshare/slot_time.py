"""Each organisation's slot-seconds, for its statement."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(slots=True)
class SlotSeconds:
    # The least of the organisation's reservation, its quota, and the slots that it held and waited for.
    entitled: float = 0.0
    # All the slots that the organisation held, borrowed ones included.
    received: float = 0.0
    # The part of the organisation's reservation that others used.
    lent: float = 0.0
    # The slots that the organisation held beyond its reservation.
    borrowed: float = 0.0
    # The slots that it wanted and did not get, which its reservation would cover if all servers worked.
    outage: float = 0.0
    # The part of `borrowed` that no organisation lent: beyond the capacity, or from capacity that none owns.
    overcommit: float = 0.0


@dataclass(slots=True)
class _OrgFigures:
    reserved: int = 0
    quota: float = 0.0
    # With every server in service.
    full_reserved: int = 0
    held: int = 0
    waiting: int = 0
    since: float = 0.0
    lent_per_idle_slot: float = 0.0
    overcommit_per_slot: float = 0.0
    totals: SlotSeconds = field(default_factory=SlotSeconds)


class SlotTime:
    """Counts borrowed slots as lent evenly by all the slots that no owner is using.

    `_lent_per_idle_slot` is the seconds for which one such slot has been lent so far. An organisation's
    `lent` follows from the growth of that total, so a dispatch or a finish updates only its own figures.
    `_overcommit_per_slot` does the same for the part of a borrowed slot that nobody lent.
    """

    def __init__(self) -> None:
        self._by_org: defaultdict[str, _OrgFigures] = defaultdict(_OrgFigures)
        self._capacity = self._reserved = self._owned = self._borrowed = 0
        self._lent_per_idle_slot = self._overcommit_per_slot = self._since = 0.0

    def configure(
        self,
        quotas: Mapping[str, float],
        reserved: Mapping[str, int],
        full: Mapping[str, int],
        capacity: int,
        now: float,
    ) -> None:
        """`full` is `reserved` with all servers in service. The rest are with those that are."""
        for org in {**self._by_org, **reserved, **full}:
            figures = self._advance(org, now)
            figures.reserved, figures.full_reserved = reserved.get(org, 0), full.get(org, 0)
            figures.quota = quotas.get(org, 0)
        self._capacity, self._reserved = capacity, sum(reserved.values())
        self._owned = sum(min(figures.held, figures.reserved) for figures in self._by_org.values())
        self._borrowed = sum(figures.held for figures in self._by_org.values()) - self._owned

    def record(self, org: str, held: int, waiting: int, now: float) -> None:
        figures = self._advance(org, now)
        owned = min(held, figures.reserved) - min(figures.held, figures.reserved)
        self._owned += owned
        self._borrowed += held - figures.held - owned
        figures.held, figures.waiting = held, waiting

    def take_totals(self, now: float) -> dict[str, SlotSeconds]:
        """The slot-seconds of each organisation since the last call."""
        taken = {}
        for org in self._by_org:
            figures = self._advance(org, now)
            if figures.totals != SlotSeconds():
                taken[org], figures.totals = figures.totals, SlotSeconds()
        return taken

    def _advance(self, org: str, now: float) -> _OrgFigures:
        """Brings the organisation's figures up to `now`, and returns them."""
        if self._borrowed:
            unused = max(self._capacity - self._owned, self._borrowed)
            self._lent_per_idle_slot += (now - self._since) * self._borrowed / unused
            self._overcommit_per_slot += (now - self._since) * (1 - (self._reserved - self._owned) / unused)
        self._since = now
        figures = self._by_org[org]
        if (elapsed := now - figures.since) > 0:
            held, reserved, totals = figures.held, figures.reserved, figures.totals
            totals.entitled += elapsed * min(reserved, figures.quota, held + figures.waiting)
            totals.received += elapsed * held
            if figures.full_reserved > reserved:
                # With no server in service every request is refused at once, so no demand can show.
                wanted = held + figures.waiting if self._capacity else figures.full_reserved
                totals.outage += elapsed * max(0, min(figures.full_reserved, wanted) - max(reserved, held))
            if held > reserved:
                totals.borrowed += elapsed * (held - reserved)
                totals.overcommit += (self._overcommit_per_slot - figures.overcommit_per_slot) * (
                    held - reserved
                )
            else:
                totals.lent += (self._lent_per_idle_slot - figures.lent_per_idle_slot) * (reserved - held)
        figures.since, figures.lent_per_idle_slot = now, self._lent_per_idle_slot
        figures.overcommit_per_slot = self._overcommit_per_slot
        return figures
