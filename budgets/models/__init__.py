from budgets.models.budgets import Alert, Budget, Kind, Period
from budgets.models.usage import (
    Horizon,
    Outcome,
    PoolUsage,
    Rollup,
    ScopeSpend,
    Span,
    TeamRollup,
    UsageRecord,
)

__all__ = [
    "Alert",
    "Budget",
    "Horizon",
    "Kind",
    "Outcome",
    "Period",
    "PoolUsage",
    "Rollup",
    "ScopeSpend",
    "Span",
    "TeamRollup",
    "UsageRecord",
]
