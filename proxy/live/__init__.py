"""State that changes with every request, and so is not kept in the database."""

from proxy.live.allowance import Allowance
from proxy.live.caps import Balance, Cap, Shortfall
from proxy.live.interface import Claim, Live
from proxy.live.local import LocalLive
from proxy.live.rates import LocalRates

__all__ = ["Allowance", "Balance", "Cap", "Claim", "Live", "LocalLive", "LocalRates", "Shortfall"]
