"""Tells the inference path's caches that an account, a key or a budget has changed."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Literal, NamedTuple

from django.db import transaction
from django.dispatch import Signal


class Change(NamedTuple):
    kind: Literal["org", "team", "user", "key", "budget", "notice", "everything"]
    # An organisation's or team's name, a user's primary key, a key's ID or a budget's scope.
    name: str | None


# Empties every cache, for a replica that may have missed changes.
EVERYTHING = Change("everything", None)

# Sent with `change=`, on the thread that made the change or heard of it from another replica.
changed = Signal()

# Sent with `actor=`, `key=` and `tags=` before a key gets new tags. A receiver refuses them by raising.
adding_tags = Signal()

_is_gathering = ContextVar("is_gathering", default=False)


def announce(change: Change) -> None:
    """Sends `changed` after the commit. Any sooner, a cache could read the old state again and keep it."""
    if not _is_gathering.get():
        transaction.on_commit(lambda: changed.send(sender=None, change=change))


@contextlib.contextmanager
def announced_as_one() -> Iterator[None]:
    """For thousands of changes in one transaction, which would each be a message to every replica."""
    token = _is_gathering.set(True)
    try:
        yield
    finally:
        _is_gathering.reset(token)
    announce(EVERYTHING)
