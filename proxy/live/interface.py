from collections.abc import Sequence
from typing import NamedTuple, Protocol

from accounts.callers import RateLimits
from proxy.live.allowance import Allowance
from proxy.live.caps import Balance, Cap, Shortfall


class Claim(NamedTuple):
    """One request. What it takes is kept under its ID."""

    id: str
    key_id: str
    limits: RateLimits
    tokens: int


class Hold(NamedTuple):
    claim: Claim
    caps: Sequence[Cap]
    amount: int


class Live(Protocol):
    """Each method is one atomic step, and is given all that it needs, so it can be one round trip.

    When the state cannot be reached, `admit`, `hold` and `balances` raise a 503. The others never fail.
    """

    async def admit(self, claim: Claim, caps: Sequence[Cap]) -> tuple[Allowance, Shortfall | None]:
        """On arrival. Takes from the key's three limits, or from none if a limit or a budget refuses."""

    async def hold(self, claim: Claim, caps: Sequence[Cap], amount: int) -> Shortfall | None:
        """At dispatch. Holds the amount on every budget, or on none if one has nothing left."""

    async def settle(self, claim: Claim, used_tokens: int, caps: Sequence[Cap], cost: int) -> None:
        """At the end, once. Gives back whatever the claim took, if anything, and adds the cost to `caps`."""

    async def settled(self) -> None:
        """Waits until every `settle` so far has taken effect, which `settle` itself need not."""

    async def catch_up(self, spends: Sequence[tuple[Cap, int]]) -> None:
        """Raises each budget's spend to what the ledger shows, and never lowers it.

        A cost is settled before it is stored, so what the count has beyond the ledger is spend not yet
        stored. The larger of the two therefore misses nothing and counts nothing twice.
        """

    async def balances(self, caps: Sequence[Cap]) -> list[Balance]: ...
