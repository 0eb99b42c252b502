"""The admin API for budgets and usage."""
