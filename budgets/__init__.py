"""The ledger of usage, and the budgets, alerts and reports that are based on it."""
