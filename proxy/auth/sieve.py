"""Picks the real keys out of what networks send once they have failed too often.

One query serves many secrets. So guesses cost the database little, and shut out nobody who shares an address.
"""

import asyncio

from django.db.models import Q

from accounts.models import Key
from llmflow.core.db.queries import DatabaseUnavailable, run_query

GATHER_SECONDS = 0.05
# Those that come after this many within one gathering are taken for guesses.
MAX_SECRETS = 2000
HASH_FIELDS = ("secret_hash", "previous_secret_hash", "next_secret_hash")


class Sieve:
    def __init__(self) -> None:
        self._gathered: set[str] = set()
        self._next_query: asyncio.Task[set[str]] | None = None
        self._one_at_a_time = asyncio.Lock()

    async def is_key(self, digest: str) -> bool:
        if len(self._gathered) >= MAX_SECRETS:
            return False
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
                return set()


def _hashes_of_keys_among(digests: set[str]) -> set[str]:
    held = Q(*((f"{field}__in", digests) for field in HASH_FIELDS), _connector=Q.OR)
    keys = Key.objects.filter(held, revoked_at=None)
    return {digest for hashes in keys.values_list(*HASH_FIELDS) for digest in hashes}
