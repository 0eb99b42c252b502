"""The counts behind rate limits and budgets. They change with every request, so no database holds them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from accounts.callers import RateLimits
from proxy.limits.caps import Balance, Cap, Shortfall
from proxy.limits.rate_status import RateStatus


class Admission(NamedTuple):
    """What one request asks of its key's rate limits. What it takes is kept under the request's ID."""

    id: str
    key_id: str
    limits: RateLimits
    tokens: int


class Hold(NamedTuple):
    admission: Admission
    caps: Sequence[Cap]
    amount: int


class Counters(Protocol):
    """Each method is one atomic step, and is given all that it needs, so it can be one round trip.

    The rules exist in Python and in Lua. tests/proxy/limits/test_counters.py runs the same cases on both.
    When the counters cannot be reached, `admit`, `hold` and `balances` raise a 503. The others never fail.
    """

    def require_ready(self) -> None:
        """Raises a 503 if the counters cannot be reached, also for a request that needs none of them."""

    async def admit(self, admission: Admission, caps: Sequence[Cap]) -> tuple[RateStatus, Shortfall | None]:
        """On arrival. Takes from the key's three limits, or from none if a limit or a budget refuses."""

    async def hold(self, admission: Admission, caps: Sequence[Cap], amount: int) -> Shortfall | None:
        """At dispatch. Holds the amount on every budget, or on none if one has nothing left."""

    async def settle(self, admission: Admission, used_tokens: int, caps: Sequence[Cap], cost: int) -> None:
        """At the end. Gives back whatever the request took, and adds the cost to `caps`.

        It does not wait before it acts. A second call only corrects the cost, by an amount of either sign.
        """

    async def settled(self) -> None:
        """Waits until every `settle` so far has taken effect, which `settle` itself need not."""

    async def catch_up(self, spends: Sequence[tuple[Cap, int]]) -> None:
        """Raises each budget's spend to what the ledger shows, and never lowers it.

        A cost is settled before it is stored, so what the count has beyond the ledger is spend not yet
        stored. The larger of the two therefore misses nothing and counts nothing twice.
        """

    async def balances(self, caps: Sequence[Cap]) -> list[Balance]: ...
