"""Remembers which secrets are keys, by their hash."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from cachetools import FIFOCache, TTLCache

from accounts.callers import Caller
from accounts.change_log import ChangeLog

MAX_KNOWN = 100_000
MAX_MISSES = 20_000


@dataclass(slots=True)
class CachedKey:
    caller: Caller
    # Hits never extend this, so `key_cache_ttl` bounds how long a change can go unseen.
    fresh_until: float
    # How many changes there had been when it was last compared with them.
    changes_seen: int

    @property
    def has_changed(self) -> bool:
        """Whether a change, perhaps a revocation, has touched the key since it was read."""
        return not self.fresh_until


class KeyCache:
    """Keys and misses are kept apart, so that a spray of guesses cannot push a real key out.

    A change only goes into `changes`, and each key is compared with those when it is next used.
    """

    def __init__(self, ttl: float, clock: Callable[[], float]) -> None:
        self._ttl, self._clock = ttl, clock
        self._known: FIFOCache[str, CachedKey] = FIFOCache(MAX_KNOWN)
        self._misses: TTLCache[str, int] = TTLCache(MAX_MISSES, ttl, clock)
        # The lookups under way, by the secret's hash and the number of changes before they began.
        self.lookups: dict[tuple[str, int], asyncio.Task[Caller | None]] = {}
        self.changes = ChangeLog()
        self.invalidate = self.changes.add

    def known(self, digest: str) -> CachedKey | None:
        known = self._known.get(digest)
        if known and known.changes_seen != self.changes.count:
            if self.changes.touches(known.caller, since=known.changes_seen):
                known.fresh_until = 0.0
            known.changes_seen = self.changes.count
        return known

    def is_recent_miss(self, digest: str) -> bool:
        """Any change ends that, since it may have brought a disabled owner's keys back."""
        return self._misses.get(digest) == self.changes.count

    def drop_old_misses(self) -> None:
        """Those of a flood lie all over the heap, and each keeps its page from going back to the system."""
        self._misses.expire()

    def remember(self, digest: str, caller: Caller | None, changes_seen: int) -> None:
        """`changes_seen` is the count from before the lookup, which a change may have overlapped."""
        self._known.pop(digest, None)
        self._misses.pop(digest, None)
        if caller:
            self._known[digest] = CachedKey(caller, self._clock() + self._ttl, changes_seen)
        else:
            self._misses[digest] = changes_seen
