"""Tells people when a budget passes its soft limit or runs out."""

from budgets.alerts.courier import run

__all__ = ["run"]
