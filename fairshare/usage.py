"""Usage that fades, like Slurm's PriorityDecayHalfLife.

Slurm multiplies by (1 - 0.693 / half_life) each second, which is the first-order form of the
exponential used here.
"""


def decay(age: float, half_life: float) -> float:
    return 0.5 ** (age / half_life)


class DecayedUsage:
    def __init__(self, half_life: float) -> None:
        self._half_life = half_life
        # Name -> (amount, the time at which it was that much).
        self._amounts: dict[str, tuple[float, float]] = {}

    def set_half_life(self, half_life: float, now: float) -> None:
        self._amounts = {name: (amount, now) for name, amount in self.totals(now).items()}
        self._half_life = half_life

    def charge(self, name: str, amount: float, now: float) -> None:
        self._amounts[name] = (self.of(name, now) + amount, now)

    def of(self, name: str, now: float) -> float:
        amount, then = self._amounts.get(name, (0.0, now))
        return amount * decay(max(0.0, now - then), self._half_life)

    def totals(self, now: float) -> dict[str, float]:
        return {name: self.of(name, now) for name in self._amounts}
