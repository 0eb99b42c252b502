"""The usage ledger, and the budgets and reports that stand on it."""
