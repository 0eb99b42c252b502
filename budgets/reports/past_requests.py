"""Single records: finding them, and listing them for a download."""

from collections.abc import Iterator
from datetime import UTC
from typing import Any

from django.core.exceptions import ValidationError
from django.db import connection
from django.db.models import Case, Q, QuerySet, When

from accounts.actor import Actor
from accounts.models import Names, User
from budgets.models import UsageRecord
from budgets.models.usage import visible_to
from budgets.money import gpu_hours
from budgets.reports.ranges import Range
from budgets.reports.spend import Report

MAX_DOWNLOADED = 1_000_000
ROWS_PER_QUERY = 1000
# With more, SQLite is made to read the range in order of time, past the records of others.
MAX_SORTED = 10_000
COLUMNS = (
    "id", "answer_id", "finished_at", "org", "team", "project", "user", "key", "tags", "endpoint", "model",
    "pool", "upstream", "streamed", "sequences", "outcome", "status", "error_code", "count", "borrowed",
    "waited_for", "queue_ms", "first_token_ms", "paused_ms", "total_ms", "attempts", "reclaims", "pauses",
    "moves", "prompt_tokens", "cached_tokens", "completion_tokens", "audio_ms", "gpu_hours", "estimated",
)  # fmt: skip

Records = QuerySet[UsageRecord]


def with_id(actor: Actor, id: str) -> UsageRecord | None:
    """By its own ID or its answer's. Some engines repeat the second, and then it means the newest."""
    visible = UsageRecord.objects.all()
    if not actor.sees_everything:
        # SQLite would otherwise look for an answer among all of a member's records.
        visible = visible.filter(_without_index(visible_to(actor, Names.load())))
    if record := visible.filter(pk=id).first():
        return record
    # Not sorted by the database, which might then walk the index of times and not that of answers.
    found = visible.filter(answer_id=id)[:ROWS_PER_QUERY] if id else []
    return max(found, key=lambda record: record.finished_at, default=None)


def ended_within(actor: Actor, names: Names, range: Range, user: str = "", **equal: str) -> Records:
    """Newest first. A team or a model is also found under its earlier names."""
    records = UsageRecord.objects.filter(finished_at__gte=range.start, finished_at__lt=range.end)
    if user:
        # After a subquery, the database would sort all of the person's records.
        records = records.filter(user_id__in=list(User.objects.named(user).values_list("pk", flat=True)))
    # What joins several parts of an index, and so finds records in no order.
    scattered = Q()
    if actor.readable_teams and not actor.sees_everything:
        scattered = visible_to(actor, names)
    else:
        records = records.visible_to(actor, names)
    for column, value in equal.items():
        values = names.every(column, value) if column in ("org", "team", "model") else [value]
        if column == "team" and len(values) > 1:
            scattered &= Q(team__in=values)
        else:
            records = records.filter(**{f"{column}__in": values})
    # SQLite would sort them all for each page, since it does not know that they are many.
    is_slow = scattered and connection.vendor == "sqlite" and records.filter(scattered)[MAX_SORTED:].exists()
    return records.filter(_without_index(scattered) if is_slow else scattered).order_by("-finished_at")


def _without_index(condition: Q) -> Case:
    return Case(When(condition, then=True), default=False)


def names_of_people(records: list[UsageRecord]) -> dict[int, str]:
    return dict(User.objects.filter(pk__in={record.user_id for record in records}).values_list("pk", "name"))


def report(records: Records, names: Names) -> Report:
    if records[MAX_DOWNLOADED:].exists():
        raise ValidationError(f"A download holds {MAX_DOWNLOADED:,} requests at most. Choose a shorter time.")
    return Report(COLUMNS, _rows(records.order_by("-finished_at", "-id"), names))


def _rows(records: Records, names: Names) -> Iterator[list[Any]]:
    """In many short queries, so that a slow reader keeps no transaction open."""
    rest = records
    while page := list(rest[:ROWS_PER_QUERY]):
        people, last = names_of_people(page), page[-1]
        for record in page:
            fields = vars(record.under_current_names(names)) | {
                "finished_at": record.finished_at.astimezone(UTC).isoformat(timespec="milliseconds"),
                "user": people.get(record.user_id),
                "gpu_hours": gpu_hours(record.cost),
            }
            yield [_as_cell(fields[column]) for column in COLUMNS]
        is_later_in_order = Q(finished_at__lt=last.finished_at) | Q(id__lt=last.id)
        # The new bound comes first, since SQLite seeks by the first of two alike.
        rest = UsageRecord.objects.filter(is_later_in_order, finished_at__lte=last.finished_at) & records


def _as_cell(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else value
