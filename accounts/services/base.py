"""The transaction and the checks that the services share."""

import contextlib
from collections.abc import Iterator
from datetime import datetime

from django.core.exceptions import ValidationError
from django.db import models, transaction
from django.utils import timezone

from accounts import audit
from accounts.models import Organisation, Team
from accounts.models.tree import Account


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


def conflict(field: str, message: str) -> ValidationError:
    return ValidationError({field: ValidationError(message, code="conflict")})


def check_active(account: Account | None) -> None:
    if isinstance(account, Team):
        check_active(account.org)
    if account and account.disabled:
        field = "org" if isinstance(account, Organisation) else type(account).__name__.lower()
        raise ValidationError({field: f"{account} is disabled."})


def check_expiry(expires_at: datetime | None) -> None:
    if expires_at and expires_at <= timezone.now():
        raise ValidationError({"expires_at": "This time has passed already."})
