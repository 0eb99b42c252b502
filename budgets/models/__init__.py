from budgets.models.budgets import Alert, Budget, Period, ScopeKind
from budgets.models.usage import (
    Horizon,
    Outcome,
    PoolUsage,
    Rollup,
    ScopeSpend,
    Span,
    StoredPosition,
    TeamRollup,
    UsageRecord,
)
