from budgets.models.usage import Outcome, PoolUsage, Rollup, UsageRecord

__all__ = ["Outcome", "PoolUsage", "Rollup", "UsageRecord"]
