"""The transaction and the checks that the services share."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from datetime import datetime

from django.core.exceptions import PermissionDenied, ValidationError
from django.db import models, transaction
from django.utils import timezone

from accounts import audit
from accounts.actor import Actor
from accounts.models import Offboarding, Organisation, Team, User
from accounts.models.tree import Account

# The most rows that one batch changes and audits while it holds the lock.
BATCH_SIZE = 250
# The pause after a batch, as a fraction of its duration, so that other writers and streams can run.
PAUSE_RATIO = 0.5

# Does one batch of work, and returns whether more may remain. It finds that work in the database each time.
Batch = Callable[[], bool]


@contextlib.contextmanager
def locked_transaction(*rows: models.Model | None) -> Iterator[None]:
    """A transaction that no other change of accounts overlaps, with `rows` read afresh inside it.

    The lock is the audit log's head, which every change needs anyway. Taking it first leaves no order
    of locks to get wrong: for example, a key cannot be added to a team that is being disabled.
    """
    with transaction.atomic():
        audit.lock_head()
        for row in filter(None, rows):
            row.refresh_from_db()
        yield


@contextlib.contextmanager
def locked_as(actor: Actor, *rows: models.Model | None) -> Iterator[Actor]:
    """A `locked_transaction` that gives the actor as they are under the lock. Check rights against that.

    The services that it is passed on to take it as it is, so an admin can finish disabling themselves.
    """
    with locked_transaction(*rows):
        if not (current := actor.read_again() if actor.read_again else actor):
            raise PermissionDenied("Your access ended before this change could be made.")
        yield replace(current, read_again=None)


def in_batches(batch: Batch) -> None:
    """Does one batch in the caller's locked transaction, and any others after it has committed."""

    def finish() -> None:
        run_batches(batch)

    if batch():
        # The change itself stands if a later batch fails, and `accounts.services.upkeep` does the rest.
        transaction.on_commit(finish, robust=True)


def run_batches(batch: Batch) -> None:
    """Call it outside any transaction, so that the lock is released after each batch."""
    while True:
        with locked_transaction():
            started = time.monotonic()
            if not batch():
                return
        time.sleep((time.monotonic() - started) * PAUSE_RATIO)


def conflict(field: str, message: str) -> ValidationError:
    return ValidationError({field: ValidationError(message, code="conflict")})


def check_active(account: Account | None) -> None:
    if isinstance(account, Team):
        check_active(account.org)
    if account and account.disabled:
        field = "org" if isinstance(account, Organisation) else type(account).__name__.lower()
        raise ValidationError({field: f"{account} is disabled."})


def check_not_offboarded(field: str, users: Iterable[User], scope: Organisation | Team | None) -> None:
    """Before giving people a role or a key in the scope."""
    org = scope.org if isinstance(scope, Team) else scope
    if org and (left := Offboarding.objects.in_force().filter(org=org, user__in=users).first()):
        raise conflict(
            field, f"{left.user} was offboarded from {org}. Its admins can readmit them on their page."
        )


def check_limit(field: str, limit: int | None) -> None:
    """Some write 0 to allow nothing and some to allow anything, so it is taken for neither."""
    if limit is not None and limit < 1:
        raise ValidationError(
            {
                field: "Use 1 or more; null removes a limit. To stop a key, suspend it with "
                "POST /admin/keys/{id}/suspend. To stop a member, remove their role."
            }
        )


def check_expiry(expires_at: datetime | None) -> None:
    if expires_at and expires_at <= timezone.now():
        raise ValidationError({"expires_at": "This time has passed already."})
