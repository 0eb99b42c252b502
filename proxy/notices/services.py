"""Sets and removes notices."""

from datetime import datetime, timedelta
from typing import Any

from django.core.exceptions import ValidationError
from django.utils import timezone

from accounts import audit, rights
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.services.base import locked_as
from llmflow.core import config
from llmflow.core.config.problems import suggestion
from proxy.models import Notice

MAX_NOTICES = 20
# Clients are told to stay away until the end, so a slip in the year must not pass.
MAX_DURATION = timedelta(days=90)


def set_notice(
    actor: Actor, text: str, ends_at: datetime, starts_at: datetime | None = None, model: str | None = None
) -> Notice:
    """Without `starts_at` it begins now, and without `model` it is about the whole gateway."""
    with locked_as(actor) as actor:
        rights.require(rights.may_set_notices(actor), "set notices")
        now = timezone.now()
        notice = Notice(
            text=" ".join(text.split()), starts_at=starts_at or now, ends_at=ends_at, model=_name_of(model)
        )
        _check(notice, now)
        Notice.objects.filter(ends_at__lte=now).delete()
        if Notice.objects.count() >= MAX_NOTICES:
            raise ValidationError(f"There are {MAX_NOTICES} notices already. Remove one first.")
        notice.save()
        audit.record(actor, "notice.set", notice, after=_audited(notice))
        announce(Change("notice", None))
    return notice


def remove_notice(actor: Actor, notice: Notice) -> None:
    with locked_as(actor) as actor:
        rights.require(rights.may_set_notices(actor), "remove notices")
        if Notice.objects.filter(pk=notice.pk).delete()[0]:
            audit.record(actor, "notice.removed", notice, before=_audited(notice))
            announce(Change("notice", None))


def _name_of(model: str | None) -> str:
    names = config.current().model_names
    if model and model not in names:
        raise ValidationError({"model": f"There is no such model{suggestion(model, names) or '.'}"})
    return names[model] if model else ""


def _check(notice: Notice, now: datetime) -> None:
    notice.full_clean()
    if not notice.text.isprintable():
        raise ValidationError({"text": "Leave out control characters."})
    if notice.ends_at <= now:
        raise ValidationError({"ends_at": "This time has passed already."})
    if notice.ends_at <= notice.starts_at:
        raise ValidationError({"ends_at": "It must end after it starts."})
    if notice.ends_at - notice.starts_at > MAX_DURATION:
        raise ValidationError({"ends_at": f"A notice may last {MAX_DURATION.days} days at most."})


def _audited(notice: Notice) -> dict[str, Any]:
    return {field: getattr(notice, field) or None for field in ("text", "model", "starts_at", "ends_at")}
