"""Keeps the sign-ins and SCIM pushes that brought a person's name without proof, until an admin decides."""

import contextlib
from collections.abc import Iterator

from django.db.models import QuerySet
from django.utils import timezone

from accounts import audit, rights
from accounts.actor import Actor
from accounts.identity import linking, reach, reused_names
from accounts.identity.models import LinkRequest
from accounts.identity.refusals import NeedsConfirmation
from accounts.services import people
from accounts.services.base import check_active, locked_as, locked_transaction
from llmflow.core.spelling import fold

# The most requests from sign-ins that are kept for one person. A further one replaces the oldest.
MAX_SIGN_INS = 10


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Put it outside the transaction that the refusal rolls back."""
    try:
        yield
    except NeedsConfirmation as refusal:
        if not LinkRequest.objects.live().filter(pk=refusal.request.pk).exists():
            _store(refusal.request)
        raise


def waiting_for(actor: Actor) -> QuerySet[LinkRequest]:
    waiting = LinkRequest.objects.live().filter(confirmed_at=None).select_related("user", "org")
    return waiting.order_by("created_at") if actor.sees_everything else waiting.none()


def confirm(actor: Actor, request: LinkRequest) -> None:
    """A sign-in's subject is linked now. A push is accepted when the provider sends it again."""
    with locked_as(actor, request.user) as actor:
        rights.require(rights.may_manage_users(actor), "link users")
        check_active(request.user)
        if request.is_from_scim:
            linking.hand_over(actor, request.org, request.user)
            LinkRequest.objects.filter(pk=request.pk).update(confirmed_at=timezone.now())
        else:
            address = next(iter(request.addresses), "")
            linking.link(actor, request.user, request.issuer, request.subject, address, request.org)
        _record(actor, "user.link_confirmed", request)


def reject(actor: Actor, request: LinkRequest) -> None:
    """For a push, the person here is renamed, so that the provider's next try creates a new one."""
    with locked_as(actor, request.user) as actor:
        rights.require(rights.may_manage_users(actor), "link users")
        _record(actor, "user.link_rejected", request)
        LinkRequest.objects.filter(pk=request.pk).delete()
        if request.is_from_scim and fold(request.user.name) in _spellings(request):
            reused_names.note_former_name(request.user.name)
            people.rename_user(actor, request.user, reused_names.spare_name(request.user))


def _spellings(request: LinkRequest) -> set[str]:
    return {fold(request.name), fold(reach.usual_name(request.org, request.name))}


def _store(request: LinkRequest) -> None:
    with locked_transaction():
        LinkRequest.objects.exclude(pk__in=LinkRequest.objects.live()).delete()
        alike = request.user.link_requests.filter(source=request.source).order_by("-created_at")
        surplus = alike if request.is_from_scim else alike[MAX_SIGN_INS - 1 :]
        LinkRequest.objects.filter(pk__in=list(surplus.values_list("pk", flat=True))).delete()
        request.save()


def _record(actor: Actor, action: str, request: LinkRequest) -> None:
    after = {"request": request.pk, "source": request.source, "subject": request.subject}
    audit.record(actor, action, request.user, after=after)
