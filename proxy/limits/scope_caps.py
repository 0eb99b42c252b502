"""One scope's budgets, as caps."""

import math

from budgets.models import Budget
from proxy.limits.caps import Cap


class ScopeCaps:
    """The caps stand until a period, a grant or an increase starts or ends."""

    def __init__(self) -> None:
        self.budgets: list[Budget] = []
        # The model and the label of each budget.
        self.identities: set[tuple[str, str]] = set()
        self._by_model: dict[str | None, list[Cap]] = {}
        self._since = self._until = 0.0

    def add(self, budget: Budget) -> None:
        self.budgets.append(budget)
        self.identities.add((budget.model, budget.label))
        self._until = 0.0

    def covering(self, model: str | None, moment: float) -> list[Cap]:
        """With "", those that decide for every model, and with None, all. Grants come by their ends."""
        if not self._since <= moment < self._until:
            self._renew(moment)
        if (caps := self._by_model.get(model)) is None:
            caps = [cap for cap in self._by_model[None] if cap.budget.model in ("", model)]
            # A grant for one model may stand in for those that cover all.
            if not model and any(budget.is_grant and budget.model for budget in self.budgets):
                caps = [cap for cap in caps if not cap.budget.is_grant]
            self._by_model[model] = caps
        return caps

    def _renew(self, moment: float) -> None:
        self.budgets.sort(key=lambda budget: (budget.ends_at.timestamp() if budget.ends_at else 0, budget.pk))
        caps = [Cap.of(budget, moment) for budget in self.budgets]
        expiries = [end.timestamp() for budget in self.budgets if (end := budget.increase_expires_at)]
        edges = [*(edge for cap in caps for edge in cap.window), *expiries]
        self._by_model, self._since = {None: caps}, moment
        self._until = min((edge for edge in edges if edge > moment), default=math.inf)
