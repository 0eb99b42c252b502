"""State that changes with every request, and so is not kept in the database."""

from proxy.live.allowance import Allowance
from proxy.live.caps import Balance, Cap, Shortfall
from proxy.live.interface import Claim, Hold, Live
from proxy.live.local import LocalLive
from proxy.live.shared import SharedLive

__all__ = ["Allowance", "Balance", "Cap", "Claim", "Hold", "Live", "LocalLive", "SharedLive", "Shortfall"]
