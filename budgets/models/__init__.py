from budgets.models.budgets import Alert, Budget, Period, ScopeKind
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
    "Outcome",
    "Period",
    "PoolUsage",
    "Rollup",
    "ScopeKind",
    "ScopeSpend",
    "Span",
    "TeamRollup",
    "UsageRecord",
]
