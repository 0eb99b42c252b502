"""Keeps what each subject's last sign-in or access token brought, so that admins can see why it did so."""

import contextlib
from collections.abc import Iterable, Mapping
from datetime import timedelta
from functools import partial

from django.db import OperationalError
from django.db.models import QuerySet
from django.utils import timezone

from accounts import credentials
from accounts.actor import Actor
from accounts.identity import linking, stale_tokens
from accounts.identity.claims import TokenClaims, is_withheld, values_of
from accounts.identity.models import ClaimsSeen
from accounts.identity.subjects import ProviderSubject
from accounts.roles import Role
from accounts.services.base import locked_transaction
from llmflow.core.config.schema.identity import Jwt, RoleMapping, Sso
from llmflow.core.db.queries import run_query
from llmflow.core.jobs import Job

LIFETIME = timedelta(days=30)
DELETION_SECONDS = 600
# A program brings a new token every few minutes. One that says nothing new is written down this often.
TOKEN_PRECISION = timedelta(days=1)
# For each provider, the most subjects that are kept without a person. In a federation, very many can try.
MAX_UNLINKED = 200
MAX_CLAIMS = 100
MAX_VALUES = 200
MAX_TEXT_LENGTH = 200


def visible_to(actor: Actor) -> QuerySet[ClaimsSeen]:
    live = ClaimsSeen.objects.filter(at__gt=timezone.now() - LIFETIME).select_related("org", "user")
    own = live if actor.sees_everything else live.filter(org__name__in=actor.orgs_as(Role.ORG_ADMIN))
    return own.order_by("-at")


def may_see_any(actor: Actor) -> bool:
    return actor.sees_everything or bool(actor.orgs_as(Role.ORG_ADMIN))


def note(
    subject: ProviderSubject,
    settings: Sso | Jwt,
    claims: TokenClaims,
    matched: Iterable[RoleMapping],
    refusal: str = "",
) -> None:
    """Call it only with verified claims, and outside the transaction that a refusal rolls back."""
    source, org_id = "sso" if isinstance(settings, Sso) else "jwt", subject.org and subject.org.pk
    identity = linking.identity_of(subject)
    if not identity and stale_tokens.predates_an_erasure(subject.issued_at):
        return
    is_theirs = identity and org_id in (None, identity.user.home_org_id)
    found = {
        "org_id": org_id,
        "source": source,
        "issuer": subject.issuer,
        "subject": subject.id,
        "name": subject.name,
        "user_id": identity.user_id if identity and is_theirs else None,
        "claims": _shown(settings, claims),
        "roles": [_described(block) for block in ([] if refusal else matched)],
        "refusal": refusal,
    }
    pk, now = credentials.digest(f"{org_id} {source} {subject.digest}"), timezone.now()
    recent = ClaimsSeen.objects.filter(pk=pk, at__gt=now - TOKEN_PRECISION)
    if source == "jwt" and recent.values(*found).first() == found:
        return
    # It is only an aid, so a database that cannot be written must not cost anyone their access.
    with contextlib.suppress(OperationalError), locked_transaction():
        ClaimsSeen(pk=pk, at=now, **found).save()
        unlinked = ClaimsSeen.objects.filter(org=org_id, user=None).order_by("-at")
        ClaimsSeen.objects.filter(pk__in=list(unlinked.values_list("pk", flat=True)[MAX_UNLINKED:])).delete()


def job() -> Job:
    return Job("delete-old-claims", partial(run_query, _delete_old), DELETION_SECONDS, on_one_replica=True)


def _delete_old() -> None:
    if (old := ClaimsSeen.objects.filter(at__lte=timezone.now() - LIFETIME)).exists():
        old.delete()


def _shown(settings: Sso | Jwt, claims: TokenClaims) -> Mapping[str, list[str] | None]:
    """Values only of the claims that the gateway reads. The others may hold anything about the person."""
    if isinstance(settings, Sso):
        of_roles = {block.claim for block in settings.roles}
    else:
        of_roles = {block.claim or settings.groups_claim for block in settings.maps}
    shown: dict[str, list[str] | None] = {_clean(name): None for name in sorted(claims)[:MAX_CLAIMS]}
    for name in (settings.subject_claim, settings.username_claim, "email", "groups", *sorted(of_roles)):
        if values := values_of(claims, name):
            shown[name] = [_clean(value) for value in values[:MAX_VALUES]]
        elif is_withheld(claims, name):
            shown[name] = ["(withheld by the provider)"]
        elif name in shown:
            shown[name] = []
    if "email_verified" in claims:
        shown["email_verified"] = [_clean(str(claims["email_verified"]).lower())]
    return shown


def _described(block: RoleMapping) -> dict[str, str | None]:
    return {name: getattr(block, name) for name in ("claim", "value", "role", "org", "team")}


def _clean(text: str) -> str:
    """PostgreSQL stores neither a NUL nor half a surrogate pair."""
    return "".join(
        letter if letter.isprintable() else "\N{REPLACEMENT CHARACTER}" for letter in text[:MAX_TEXT_LENGTH]
    )
