"""The notices of maintenance that stand above every page."""

from collections.abc import Sequence
from typing import NamedTuple

from django.utils import timezone

from accounts import rights
from accounts.actor import Actor
from llmflow.console import lookups
from proxy import runtime
from proxy.models import Notice


class Banner(NamedTuple):
    notice: Notice
    # The current name of its model, if it has one.
    model: str
    has_begun: bool
    may_remove: bool


def banners_for(actor: Actor, notices: Sequence[Notice] | None = None) -> list[Banner]:
    """By default from this process's copy, so that a page needs no query while there is no notice."""
    if not (gateway := runtime.running):
        return []
    now = timezone.now()
    notices = gateway.notices.standing(now) if notices is None else notices
    banners = [
        Banner(
            notice,
            gateway.budgets.names.current("model", notice.model),
            notice.starts_at <= now,
            rights.may_set_notices(actor),
        )
        for notice in notices
    ]
    if actor.sees_everything or not any(banner.model for banner in banners):
        return banners
    usable = {"", *(model.name for model in lookups.usable_models(actor))}
    return [banner for banner in banners if banner.model in usable]
