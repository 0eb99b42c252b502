"""Rate limits, budgets and holds, and the estimates that they rest on."""
