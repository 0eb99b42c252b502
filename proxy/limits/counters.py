"""The counts behind rate limits and budgets. They change with every request, so no database holds them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from accounts.callers import Bucket
from proxy.errors import ApiError
from proxy.limits.caps import Balance, Cap, Shortfall
from proxy.limits.rate_status import RateStatus


class Admission(NamedTuple):
    """What one request asks of its caller's rate limits. What it takes is kept under the request's ID."""

    id: str
    buckets: Sequence[Bucket]
    # What it is likely to use, for which `tpm` must have room.
    tokens: int = 0
    # The most that it can use, which is taken from `tpm` until it ends.
    advance: int = 0


class Hold(NamedTuple):
    admission: Admission
    caps: Sequence[Cap]
    amount: int


# What the rate limits and the budgets say to a request.
Verdict = tuple[RateStatus, Shortfall | None]
# Gets None if the top-up was granted, or else what stands in its way.
Ahead = Callable[[], None] | None
OnTopUp = Callable[[Shortfall | ApiError | None], None]


class Counters(Protocol):
    """Each method is one atomic step, and is given all that it needs, so it can be one round trip.

    The rules exist in Python and in Lua. tests/proxy/limits/test_counters.py runs the same cases on both.
    When the counters cannot be reached, `admit`, `hold` and `balances` raise a 503. The others never fail.
    """

    def require_ready(self) -> None:
        """Raises a 503 if the counters cannot be reached, also for a request that needs none of them."""

    def foresee(self, buckets: Sequence[Bucket], caps: Sequence[Cap]) -> Verdict:
        """Refuses only what this process knows that `admit` would, whatever the body. It takes nothing."""

    async def admit(self, admission: Admission, caps: Sequence[Cap], ahead: Ahead = None) -> Verdict:
        """On arrival. Takes from every limit of every bucket, or from none if a limit or a budget refuses.

        Counters that need a round trip call `ahead` first. The steps that it posts go along, and run only
        if the request is admitted.
        """

    async def hold(self, admission: Admission, caps: Sequence[Cap], amount: int) -> Shortfall | None:
        """At dispatch. Holds the amount on every budget, or on none if one has nothing left."""

    def held_on(self, request_id: str) -> Sequence[Cap]:
        """The caps on which one of this process's requests has its hold."""

    def top_up(self, hold: Hold, on_answer: OnTopUp) -> None:
        """Raises a running request's hold and its advance to these, or neither. It may answer at once.

        It is granted if all that is spent and held would fit the limit, but for the largest hold. So a limit
        is still passed by one request at most, and no single large request can have the streams cut.
        """

    async def settle(self, admission: Admission, used_tokens: int, caps: Sequence[Cap], cost: int) -> None:
        """At the end. Gives back whatever the request took, and adds the cost to `caps`.

        It does not wait before it acts. A second call only corrects the cost, by an amount of either sign.
        """

    def spend_provisionally(self, request_id: str, caps: Sequence[Cap], cost: int) -> None:
        """Adds a cost that may never be stored. It is taken back if this process dies first."""

    def end_provisional(self, request_id: str, *, is_stored: bool) -> None:
        """Keeps the cost, or takes it back as far as `catch_up` has not shown it to be in the ledger."""

    def in_flight(self, buckets: Sequence[Bucket]) -> AbstractContextManager[None]:
        """A block that counts as a request against `max_inflight`, in this process alone."""

    async def settled(self) -> None:
        """Waits until every `settle` so far has taken effect, which `settle` itself need not."""

    async def catch_up(self, spends: Sequence[tuple[Cap, int]]) -> None:
        """Raises each budget's spend to what the ledger shows, and never lowers it.

        A cost is settled before it is stored, so what the count has beyond the ledger is spend not yet
        stored. The larger of the two therefore misses nothing and counts nothing twice.
        """

    async def balances(self, caps: Sequence[Cap]) -> list[Balance]: ...
