"""Picks the real keys out of a flood of unknown secrets.

One query serves many secrets. So guesses cost the database little, and shut out nobody who shares an address.
"""

import asyncio

from django.db.models import Q

from accounts.models import Key
from llmflow.core.db.queries import DatabaseUnavailable, run_query
from proxy.errors import ApiError, unavailable

GATHER_SECONDS = 0.02
MAX_SECRETS = 2000
HASH_FIELDS = ("secret_hash", "previous_secret_hash", "next_secret_hash")


class Sieve:
    def __init__(self) -> None:
        self._gathered: set[str] = set()
        self._next_query: asyncio.Task[set[str]] | None = None
        self._one_at_a_time = asyncio.Lock()

    async def is_key(self, digest: str) -> bool:
        if len(self._gathered) >= MAX_SECRETS:
            raise too_many_lookups()
        self._gathered.add(digest)
        self._next_query = self._next_query or asyncio.create_task(self._query())
        return digest in await asyncio.shield(self._next_query)

    async def _query(self) -> set[str]:
        async with self._one_at_a_time:
            await asyncio.sleep(GATHER_SECONDS)
            digests, self._gathered, self._next_query = self._gathered, set(), None
            try:
                return await run_query(_hashes_of_keys_among, digests)
            except DatabaseUnavailable:
                # Each one's own lookup then meets the outage, and reports it.
                return digests


def too_many_lookups() -> ApiError:
    return unavailable("overloaded", "Too many keys are waiting to be checked.")


def _hashes_of_keys_among(digests: set[str]) -> set[str]:
    held = Q(*((f"{field}__in", digests) for field in HASH_FIELDS), _connector=Q.OR)
    keys = Key.objects.filter(held, revoked_at=None)
    return {digest for hashes in keys.values_list(*HASH_FIELDS) for digest in hashes}
