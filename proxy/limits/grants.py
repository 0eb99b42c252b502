"""Chooses the one grant that a request spends from, on each of its scopes that has any."""

from collections.abc import Collection, Sequence

from proxy.limits.caps import Cap, Shortfall
from proxy.limits.counters import Counters


class GrantChoice:
    """For one step of a request. The counters take or refuse a choice whole, and a refusal leads to the next.

    So the counters need know nothing of grants, and each grant is passed by one request at most.
    """

    def __init__(
        self, caps: Sequence[Cap], counters: Counters, now: float, held: Collection[int] = ()
    ) -> None:
        """A scope's grants come in the order of their ends. `held` has the budgets that the request holds."""
        self.caps = caps
        self._grants: dict[str, list[Cap]] = {}
        for cap in caps:
            if cap.budget.is_grant:
                self._grants.setdefault(cap.budget.scope, []).append(cap)
        if self._grants:
            self._counters, self._now, self._held = counters, now, held
            self._repeating = [cap for cap in caps if not cap.budget.is_grant]
            self._refused: dict[int, Shortfall] = {}
            self.caps = self._choose()

    def move_on(self, shortfall: Shortfall) -> bool:
        """Takes the counters' refusal of `caps`, and says whether `caps` is now another choice to try."""
        budget, refused = shortfall.cap.budget, self.caps
        if not budget.is_grant or budget.id in self._refused:
            return False
        self._refused[budget.id] = shortfall
        self.caps = self._choose()
        return self.caps != refused

    def _choose(self) -> list[Cap]:
        return [*self._repeating, *map(self._first_with_room, self._grants.values())]

    def _first_with_room(self, grants: list[Cap]) -> Cap:
        if len(grants) == 1:
            return grants[0]
        shortfalls = []
        # A running request stays on its grant while it can, and its own hold is no reason to leave it.
        for cap in sorted(grants, key=lambda cap: cap.budget.id not in self._held):
            shortfall = self._refused.get(cap.budget.id)
            if not (shortfall or cap.budget.id in self._held):
                shortfall = self._counters.foresee((), [cap])[1]
            if not shortfall:
                return cap
            shortfalls.append(shortfall)
        return min(shortfalls, key=self._wait_for).cap

    def _wait_for(self, shortfall: Shortfall) -> tuple[int, float]:
        """Ranks first the grant that can have room soonest, which is the one for a refusal to name."""
        start, end = shortfall.cap.window
        if not shortfall.exhausted:
            return 0, end
        return (1, start) if self._now < start else (2, -end)
