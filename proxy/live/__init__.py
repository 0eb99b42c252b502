"""State that changes with every request, and so is not kept in the database."""

from proxy.live.allowance import Allowance
from proxy.live.rates import LocalRates

__all__ = ["Allowance", "LocalRates"]
