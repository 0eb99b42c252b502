"""Tells the caches on the inference path that something they hold has changed."""

from typing import Literal, NamedTuple

from django.db import transaction
from django.dispatch import Signal


class Change(NamedTuple):
    kind: Literal["org", "team", "user", "key", "budget", "everything"]
    # An organisation's or team's name, a user's primary key, a key's ID or a budget's scope.
    name: str | None


# For a replica that may have missed changes. It concerns every caller and every budget.
EVERYTHING = Change("everything", None)

# Sent with `change=`, on the thread that made the change or heard of it from another replica.
changed = Signal()


def announce(change: Change) -> None:
    """Waits for the commit, or a cache could read the old state again and keep it."""
    transaction.on_commit(lambda: changed.send(sender=None, change=change))
