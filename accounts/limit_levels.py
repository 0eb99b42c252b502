"""Splits the rate limits over a key by the authority that set them.

Each authority's limits are counted apart. So nobody refills a limit from above by lowering and raising
their own, and nobody multiplies it by handing out keys that each have the whole of it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

from accounts.models import Key, Team
from accounts.models.keys import LIMITS, Authority

# For each authority, its value of some of `LIMITS`.
Levels = Mapping[int, Mapping[str, int]]


def over_members(team: Team, key: Key | None = None) -> Levels:
    """What holds each member of the team over all their keys, or the part of that which holds this key."""
    levels: dict[int, dict[str, int]] = defaultdict(dict)
    for name in LIMITS:
        for level, limit in _tightenings(team, name, {Authority.TEAM: team.member_limits.get(name)}):
            if not (key and _is_exempt(key, name, level, limit)):
                levels[level][name] = limit
    return levels


def over_key(key: Key) -> Levels:
    levels: dict[int, dict[str, int]] = defaultdict(dict)
    for name in LIMITS:
        own, ceiling = getattr(key, name), key.ceiling(name)
        below: dict[int, int | None] = {Authority.TEAM: key.granted_limits.get(name) if key.owner_id else own}
        if own and own < (ceiling or math.inf):
            below[Authority.OWNER] = own
        for level, limit in _tightenings(key, name, below):
            levels[level][name] = limit
    return levels


def _tightenings(holder: Team | Key, name: str, below: Mapping[int, int | None]) -> Iterator[tuple[int, int]]:
    """From the top down, each authority whose limit is lower than all those above it."""
    lowest = math.inf
    limits = {int(level): limit for level, limit in (*holder.bounds.get(name, {}).items(), *below.items())}
    for level in sorted(limits, reverse=True):
        if (limit := limits[level]) and limit < lowest:
            lowest = limit
            yield level, limit


def _is_exempt(key: Key, name: str, level: int, limit: int) -> bool:
    """An admin's limit on a key replaces the members' limits of that authority and below.

    A higher authority's gives way only to an exception that it found in place, and kept.
    """
    if name not in key.granted_limits:
        return False
    return level <= key.set_by(name) or (key.granted_limits[name] or math.inf) > limit
