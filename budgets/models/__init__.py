from budgets.models.adjustments import Adjustment
from budgets.models.alerts import Alert, MutedAlert
from budgets.models.asking import BudgetRequest, RequestState
from budgets.models.budgets import REPEATING, Budget, Period, ScopeKind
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
