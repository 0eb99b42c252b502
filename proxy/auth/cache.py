"""Remembers which secrets are keys, by their hash."""

from collections.abc import Callable
from dataclasses import dataclass

from cachetools import FIFOCache

from accounts.callers import Caller
from accounts.changes import Change

MAX_KNOWN = 100_000
MAX_MISSES = 20_000


@dataclass(slots=True)
class CachedKey:
    caller: Caller
    # Hits never extend this, so `key_cache_ttl` bounds how long a change can go unseen.
    fresh_until: float

    @property
    def has_changed(self) -> bool:
        """Whether a change, perhaps a revocation, has touched the key since it was read."""
        return not self.fresh_until


class KeyCache:
    """Keys and misses are kept apart, so that a spray of guesses cannot push a real key out.

    A key that goes stale stays known: it is looked up again, but its network's failures never block it.
    """

    def __init__(self, ttl: float, clock: Callable[[], float]) -> None:
        self._ttl, self._clock = ttl, clock
        self._known: FIFOCache[str, CachedKey] = FIFOCache(MAX_KNOWN)
        self._misses: FIFOCache[str, float] = FIFOCache(MAX_MISSES)
        # Counts changes, so that a lookup which overlapped one is not trusted afterwards.
        self.generation = 0

    def known(self, digest: str) -> CachedKey | None:
        return self._known.get(digest)

    def is_recent_miss(self, digest: str) -> bool:
        return self._misses.get(digest, 0.0) > self._clock()

    def remember(self, digest: str, caller: Caller | None, generation: int) -> None:
        overlapped, known = generation != self.generation, self._known.get(digest)
        if overlapped and caller and known and not known.has_changed:
            # The change was to something else. Marked as changed, the key would be refused in an outage.
            return
        fresh_until = 0.0 if overlapped else self._clock() + self._ttl
        self._known.pop(digest, None)
        self._misses.pop(digest, None)
        if caller:
            self._known[digest] = CachedKey(caller, fresh_until)
        else:
            self._misses[digest] = fresh_until

    def invalidate(self, change: Change) -> None:
        self.generation += 1
        # The change may have brought a disabled owner's keys back.
        self._misses.clear()
        for known in self._known.values():
            if known.caller.is_affected_by(change):
                known.fresh_until = 0.0
