"""Past fair-share usage, for a gateway that has just started."""

from datetime import timedelta

from django.utils import timezone

from budgets.models import PoolUsage
from fairshare.usage import decay

# What is older than this many half-lives has decayed below a millionth.
HALF_LIVES = 20
MAX_AGE = timedelta(days=3660)


def decayed_usage(half_life: float) -> dict[tuple[str, str], float]:
    """Usage as of now, for each pool and organisation. An hour's usage counts from its middle."""
    now = timezone.now()
    since = now - min(timedelta(seconds=HALF_LIVES * half_life, hours=1), MAX_AGE)
    totals: dict[tuple[str, str], float] = {}
    hours = PoolUsage.objects.filter(start__gte=since).values_list("pool", "org", "start", "usage")
    for pool, org, start, usage in hours:
        age = max(0.0, (now - start).total_seconds() - 1800)
        totals[pool, org] = totals.get((pool, org), 0.0) + usage * decay(age, half_life)
    return totals
