from budgets.models.adjustments import Adjustment
from budgets.models.budgets import REPEATING, Alert, Budget, Period, ScopeKind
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
