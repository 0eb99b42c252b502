"""The account of the memory that clients can make this process hold. Whoever holds most gives way."""

import heapq
import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from functools import lru_cache
from ipaddress import IPv6Address, IPv6Network
from typing import Self

from accounts.callers import Caller
from llmflow.core import config
from llmflow.core.addresses import IPAddress
from llmflow.core.jobs import Job
from proxy.errors import ApiError

logger = logging.getLogger(__name__)

# Who a claim counts against, widest first: an organisation, team, person and key, or `KEYLESS` and a network.
Holder = tuple[str, ...]
GiveWay = Callable[[ApiError], object]

KEYLESS = ""
# Anyone can come without a key, so all who do are ranked as one organisation that holds this many times more.
KEYLESS_WEIGHT = 8
# Choosing who gives way reads every claim. So this part of the bound is freed too, if that loses no work.
SPARE_PART = 1 / 32
REPORT_SECONDS = 10
REPORTED_HOLDERS = 5


class Stage(IntEnum):
    """A holder's claims give way in this order, which loses least."""

    ARRIVING = 0
    WAITING = 1
    RUNNING = 2
    # It has been paid for.
    ANSWERED = 3


def holder_of(caller: Caller) -> Holder:
    return caller.org, caller.team, caller.person, caller.key_id


@lru_cache(maxsize=4096)
def holder_at(address: IPAddress | None) -> Holder:
    if isinstance(address, IPv6Address):
        # One host may use every address of a /64.
        return KEYLESS, str(IPv6Network((address, 64), strict=False))
    return KEYLESS, str(address or "an unknown address")


class Claim:
    """What one request or connection holds. Leaving the block gives it back."""

    __slots__ = ("_account", "give_way", "holder", "size", "stage")

    def __init__(self, account: "Account", holder: Holder, give_way: GiveWay | None = None) -> None:
        self._account, self.holder, self.size, self.stage = account, holder, 0, Stage.ARRIVING
        # Has to free what is held. Without it, the claim can only be refused more.
        self.give_way = give_way

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def resize(self, size: int) -> None:
        """Makes others give way if need be. Raises the refusal if it is this claim's own turn to."""
        if size != self.size:
            grows = size > self.size
            self._account.enter(self, size)
            if grows:
                self._account.make_room(self)

    def move_to(self, holder: Holder) -> None:
        if holder != self.holder:
            size = self.size
            self._account.enter(self, 0)
            self.holder = holder
            self._account.enter(self, size)

    def close(self) -> None:
        self._account.enter(self, 0)
        self.give_way = None


class Account:
    """Shares out a bound, of which no key may hold more than `key_part`. Nor may the keyless together."""

    def __init__(
        self,
        setting: str,
        bound: Callable[[], int],
        refusal: Callable[[], ApiError],
        *,
        key_part: float = 1,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._setting, self._bound, self._refusal, self._key_part = setting, bound, refusal, key_part
        self.used = 0
        # Those that hold anything, oldest first.
        self._claims: dict[Claim, None] = {}
        self._used_by_key: dict[str, int] = {}
        self._gave_way: Counter[Holder] = Counter()
        self._clock, self._reported_at = clock, -math.inf

    def enter(self, claim: Claim, size: int) -> None:
        if not (change := size - claim.size):
            return
        claim.size, key = size, _key_of(claim)
        self.used += change
        if used_by_key := self._used_by_key.get(key, 0) + change:
            self._used_by_key[key] = used_by_key
        else:
            del self._used_by_key[key]
        if size:
            self._claims[claim] = None
        else:
            del self._claims[claim]

    def make_room(self, grown: Claim) -> None:
        bound, key = self._bound(), _key_of(grown)
        if self._used_by_key[key] > (part := bound * self._key_part):
            self._free([claim for claim in self._claims if _key_of(claim) == key], part, grown)
        if self.used > bound:
            self._free(list(self._claims), bound, grown)
        if not grown.size:
            raise self._refusal()

    def _free(self, claims: list[Claim], bound: float, grown: Claim) -> None:
        room = bound - sum(claim.size for claim in claims)
        for claim in _in_turn(claims):
            if room >= 0 and (room >= bound * SPARE_PART or claim.stage >= Stage.RUNNING):
                return
            if claim is grown or claim.give_way:
                room += claim.size
                self.enter(claim, 0)
                self._gave_way[claim.holder] += 1
            if claim is not grown and claim.give_way:
                claim.give_way(self._refusal())

    async def report(self) -> None:
        """Logs who has given way, in one line for however many."""
        if not self._gave_way or self._clock() < self._reported_at + REPORT_SECONDS:
            return
        most = self._gave_way.most_common(REPORTED_HOLDERS)
        names = ", ".join(f"{count} of {_describe(holder)}" for holder, count in most)
        logger.warning("%d gave way to keep within %s: %s", self._gave_way.total(), self._setting, names)
        self._gave_way, self._reported_at = Counter(), self._clock()


def _key_of(claim: Claim) -> str:
    """`KEYLESS` for all who have none, since they share one key's part."""
    return claim.holder[0] and claim.holder[-1]


def _in_turn(claims: Sequence[Claim], level: int = 0) -> Iterator[Claim]:
    """The order of giving way. At each level, the next is from whoever would then still hold most.

    Few are usually needed, so a holder's claims are ranked only once its turn has come.
    """
    if level == len(claims[0].holder):
        # Of equals, the one that has been arriving longest goes first, and after that stage the newest.
        arriving = [claim for claim in claims if claim.stage is Stage.ARRIVING]
        others = [claim for claim in reversed(claims) if claim.stage is not Stage.ARRIVING]
        yield from sorted(arriving + others, key=lambda claim: (claim.stage, -claim.size))
        return
    groups = defaultdict(list)
    for claim in claims:
        groups[claim.holder[level]].append(claim)
    largest_first = []
    for place, (name, group) in enumerate(groups.items()):
        weight = KEYLESS_WEIGHT if name == KEYLESS and not level else 1
        held = sum(claim.size for claim in group)
        largest_first.append((-held * weight, place, weight, _in_turn(group, level + 1)))
    heapq.heapify(largest_first)
    while largest_first:
        rank, place, weight, rest = heapq.heappop(largest_first)
        if turn := next(rest, None):
            heapq.heappush(largest_first, (rank + turn.size * weight, place, weight, rest))
            yield turn


def _describe(holder: Holder) -> str:
    if holder[0] != KEYLESS:
        return f"key {holder[-1]} (team {holder[1]})"
    return f"{holder[1]} (no key)"


def _memory_bound() -> int:
    limits = config.current().limits
    # A key's part has to fit a body of the largest size, with room for its answer.
    return max(limits.max_memory_bytes, 4 * limits.max_body_bytes)


def _memory_full() -> ApiError:
    message = (
        "Your requests and unread answers hold more than their part of the gateway's memory. "
        "Send fewer large requests at once, and read each answer."
    )
    return ApiError(429, "memory_full", message, retry_after=5)


account = Account("limits.max_memory_bytes", _memory_bound, _memory_full, key_part=1 / 2)


def job() -> Job:
    return Job("report-memory", account.report, 1)
