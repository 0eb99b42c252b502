"""Measures each pool's recent long requests, for the servers whose capacity depends on their KV cache.

It reads the ledger, so every replica finds the same, a restart forgets nothing, and no request is slowed.
"""

from collections import defaultdict
from collections.abc import Mapping
from datetime import timedelta
from fractions import Fraction

from django.utils import timezone

from accounts.models.names import Names
from budgets.models import UsageRecord
from llmflow.core import config
from llmflow.core.db.queries import run_query
from proxy.engines.capacity import LongRequest
from proxy.scheduling.queue import PoolQueue

INTERVAL_SECONDS = 30
# A pool's recent requests are those of this time, and at most so many.
RECENT, MAX_RECORDS = timedelta(minutes=15), 10_000
# An organisation's long request is the shortest of its longest tenth, or of so many if that is more.
FEWEST_LONG = 5


async def measure(pools: Mapping[str, PoolQueue]) -> None:
    for queue in list(pools.values()):
        if any(server.capacity.kv_tokens for server in queue.servers.values()):
            shares = {org.name: Fraction(org.share) for org in config.current().orgs.values() if org.share}
            queue.follow_long_requests(await run_query(_long_requests, queue.name, shares, queue.names))


def _long_requests(pool: str, shares: Mapping[str, Fraction], names: Names) -> list[LongRequest]:
    """By what the engines ran, since a client may ask for any `max_tokens` at no cost."""
    served = UsageRecord.objects.filter(
        pool__in=names.every("pool", pool), finished_at__gte=timezone.now() - RECENT, prompt_tokens__gt=0
    ).values_list("org", "prompt_tokens", "completion_tokens", "sequences")
    lengths: defaultdict[str, list[int]] = defaultdict(list)
    for org, prompt, answer, sequences in served.order_by("-finished_at")[:MAX_RECORDS]:
        lengths[names.current("org", org)].append(((prompt or 0) + (answer or 0)) // max(1, sequences))
    return [LongRequest(share, _long(lengths[org])) for org, share in shares.items()]


def _long(lengths: list[int]) -> int | None:
    count = max(FEWEST_LONG, len(lengths) // 10)
    return max(1, sorted(lengths)[-count]) if len(lengths) >= count else None
