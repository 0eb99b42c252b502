"""How far each source of records or sums has been stored, so that nothing in it is added twice."""

import contextlib
from collections.abc import Iterator

from django.db import connection, transaction

from budgets.models import StoredPosition


@contextlib.contextmanager
def advancing(source: str) -> Iterator[StoredPosition]:
    """A transaction in which to store what follows the source's position, and to move the position on.

    The row is locked, so a second try waits for a first that only seemed to fail, and sees what it stored.
    """
    with transaction.atomic():
        _require_durable_commit()
        row, _ = StoredPosition.objects.select_for_update().get_or_create(source=source)
        yield row
        row.save()


def _require_durable_commit() -> None:
    """The source is deleted after the commit, whatever the server's own setting. SQLite's is always on."""
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT set_config('synchronous_commit', 'on', true)"
                " WHERE current_setting('synchronous_commit') = 'off'"
            )
