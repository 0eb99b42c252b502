"""What the services share."""

import contextlib
from collections.abc import Iterator
from datetime import datetime

from django.core.exceptions import ValidationError
from django.db import models, transaction
from django.utils import timezone

from accounts import audit
from accounts.models import Organisation, Project, Team


@contextlib.contextmanager
def locked_transaction(*rows: models.Model | None) -> Iterator[None]:
    """A transaction that no other change of accounts overlaps, with `rows` read afresh inside it.

    Every change has to lock the audit log's head in the end. Taking that lock first costs little more,
    and leaves no order of locks to get wrong: a key cannot slip into a team that is being disabled.
    """
    with transaction.atomic():
        audit.lock_head()
        for row in filter(None, rows):
            row.refresh_from_db()
        yield


def conflict(field: str, message: str) -> ValidationError:
    return ValidationError({field: ValidationError(message, code="conflict")})


def check_active(node: Organisation | Team | Project | None) -> None:
    if isinstance(node, Team):
        check_active(node.org)
    if node and node.disabled:
        field = "org" if isinstance(node, Organisation) else type(node).__name__.lower()
        raise ValidationError({field: f"{node} is disabled."})


def check_expiry(expires_at: datetime | None) -> None:
    if expires_at and expires_at <= timezone.now():
        raise ValidationError({"expires_at": "This time has passed already."})
