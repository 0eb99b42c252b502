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

# Whose an allotment is, widest first: an organisation, team, person and key, or `KEYLESS` and a network.
Holder = tuple[str, ...]
GiveWay = Callable[[ApiError], object]

KEYLESS = ""
# Anyone can come without a key, so all who do are ranked as one organisation that holds this many times more.
KEYLESS_WEIGHT = 8
# Choosing who gives way reads every allotment. So this part is freed too, short of anything that runs.
SPARE_PART = 1 / 32
REPORT_SECONDS = 10
REPORTED_HOLDERS = 5


class Stage(IntEnum):
    """A holder's allotments give way in this order, which loses least."""

    ARRIVING = 0
    WAITING = 1
    RUNNING = 2
    # It has been paid for.
    ANSWERED = 3


def holder_of(caller: Caller, *, is_line: bool = False) -> Holder:
    """A key's lines have a part of their own, so that they give way before its other requests."""
    return caller.org, caller.team, caller.person, f"{caller.key_id}'s batches" if is_line else caller.key_id


def person_of(holder: Holder) -> Holder:
    """For someone without a key, their network."""
    return holder[:3]


@lru_cache(maxsize=4096)
def holder_at(address: IPAddress | None) -> Holder:
    if isinstance(address, IPv6Address):
        # One host may use every address of a /64.
        return KEYLESS, str(IPv6Network((address, 64), strict=False))
    return KEYLESS, str(address or "an unknown address")


class Allotment:
    """What one request or connection holds. Leaving the block gives it back."""

    __slots__ = ("_account", "give_way", "holder", "size", "stage")

    def __init__(self, account: "Account", holder: Holder, give_way: GiveWay | None = None) -> None:
        self._account, self.holder, self.size, self.stage = account, holder, 0, Stage.ARRIVING
        # Has to free what is held. Without it, the allotment can only be refused more.
        self.give_way = give_way

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def resize(self, size: int) -> None:
        """Makes others give way if need be. Raises the refusal if it is this allotment's own turn to."""
        if size != self.size:
            grows = size > self.size
            self._account.enter(self, size)
            if grows:
                self._account.make_room(self)

    def move_to(self, holder: Holder) -> None:
        if not self.size:
            self.holder = holder
        elif holder != self.holder:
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
        self._allotments: dict[Allotment, None] = {}
        self._used_by_key: dict[str, int] = {}
        self._gave_way: Counter[Holder] = Counter()
        self._clock, self._reported_at = clock, -math.inf

    def enter(self, allotment: Allotment, size: int) -> None:
        if not (change := size - allotment.size):
            return
        allotment.size, key = size, _key_of(allotment)
        self.used += change
        if used_by_key := self._used_by_key.get(key, 0) + change:
            self._used_by_key[key] = used_by_key
        else:
            del self._used_by_key[key]
        if size:
            self._allotments[allotment] = None
        else:
            del self._allotments[allotment]

    def make_room(self, grown: Allotment) -> None:
        bound, key = self._bound(), _key_of(grown)
        if self._used_by_key[key] > (part := bound * self._key_part):
            self._free(
                [allotment for allotment in self._allotments if _key_of(allotment) == key], part, grown
            )
        if self.used > bound:
            self._free(list(self._allotments), bound, grown)
        if not grown.size:
            raise self._refusal()

    def _free(self, allotments: list[Allotment], bound: float, grown: Allotment) -> None:
        room = bound - sum(allotment.size for allotment in allotments)
        for allotment in _in_turn(allotments):
            if room >= 0 and (room >= bound * SPARE_PART or allotment.stage >= Stage.RUNNING):
                return
            if allotment is grown or allotment.give_way:
                room += allotment.size
                self.enter(allotment, 0)
                self._gave_way[allotment.holder] += 1
            if allotment is not grown and allotment.give_way:
                allotment.give_way(self._refusal())

    async def report(self) -> None:
        """Logs who has given way, in one line for however many."""
        if not self._gave_way or self._clock() < self._reported_at + REPORT_SECONDS:
            return
        most = self._gave_way.most_common(REPORTED_HOLDERS)
        names = ", ".join(f"{count} of {_describe(holder)}" for holder, count in most)
        logger.warning("%d gave way to keep within %s: %s", self._gave_way.total(), self._setting, names)
        self._gave_way, self._reported_at = Counter(), self._clock()


def _key_of(allotment: Allotment) -> str:
    """`KEYLESS` for all who have none, since they share one key's part."""
    return allotment.holder[0] and allotment.holder[-1]


def _in_turn(allotments: Sequence[Allotment], level: int = 0) -> Iterator[Allotment]:
    """The order of giving way. At each level, the next is from whoever would then still hold most.

    Few are usually needed, so a holder's allotments are ranked only once its turn has come.
    """
    if level == len(allotments[0].holder):
        # Of equals, the one that has been arriving longest goes first, and after that stage the newest.
        arriving = [allotment for allotment in allotments if allotment.stage is Stage.ARRIVING]
        others = [allotment for allotment in reversed(allotments) if allotment.stage is not Stage.ARRIVING]
        yield from sorted(arriving + others, key=lambda allotment: (allotment.stage, -allotment.size))
        return
    groups = defaultdict(list)
    for allotment in allotments:
        groups[allotment.holder[level]].append(allotment)
    largest_first = []
    for place, (name, group) in enumerate(groups.items()):
        weight = KEYLESS_WEIGHT if name == KEYLESS and not level else 1
        held = sum(allotment.size for allotment in group)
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
    # A key's part has to fit a body of the largest size, with room for its answer or its copy.
    return max(limits.max_memory_bytes, 4 * limits.largest_request_bytes)


def _memory_full() -> ApiError:
    message = (
        "Your requests and unread answers hold more than their part of the gateway's memory. "
        "Send fewer large requests at once, and read each answer."
    )
    return ApiError(429, "memory_full", message, retry_after=5)


account = Account("limits.max_memory_bytes", _memory_bound, _memory_full, key_part=1 / 2)


def job() -> Job:
    return Job("report-memory", account.report, 1)
