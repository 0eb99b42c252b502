"""How much a team may store, and how much of the disk all teams may take."""

from django.db.models import Count, Sum
from django.utils import timezone

from llmflow.core import config
from proxy.batches import storage
from proxy.batches.models import File
from proxy.errors import ApiError

MAX_FILES_PER_TEAM = 10_000


def require_room(team_id: int, more_bytes: int = 0, more_files: int = 0) -> None:
    """Results are paid for, so they are stored even past the quota. Nothing more is then begun."""
    teams = File.objects.filter(team=team_id).undestroyed()
    counted = teams.exclude(pk__in=teams.filter(expires_at__lte=timezone.now()).unused())
    stored = counted.aggregate(size=Sum("bytes", default=0), files=Count("pk"))
    quota = config.current().batches.team_quota_bytes
    if stored["size"] + more_bytes > quota:
        raise _exceeded(
            f"Your team may store {quota:,} bytes, and has {stored['size']:,} stored or arriving."
        )
    if stored["files"] + more_files > MAX_FILES_PER_TEAM:
        raise _exceeded(f"Your team may store {MAX_FILES_PER_TEAM:,} files.")


def require_disk(room: float, more_bytes: int) -> None:
    """What other uploads have reserved counts whole, though some of it is on the disk already."""
    arriving = File.objects.being_written().aggregate(size=Sum("bytes", default=0))["size"]
    if arriving + more_bytes > room:
        raise storage.full()


def _exceeded(state: str) -> ApiError:
    message = f"{state} Delete files that you no longer need, or ask the operator for more room."
    return ApiError(413, "file_quota_exceeded", message)
