from typing import Any

from django.core.exceptions import ValidationError
from django.db import transaction
from django.utils import timezone

from accounts import audit, credentials
from accounts.actor import Actor, require
from accounts.changes import Change, announce
from accounts.models import Key, Project, Team, User


@transaction.atomic
def create_key(
    actor: Actor,
    *,
    team: Team,
    project: Project | None = None,
    owner: User | None = None,
    name: str = "",
    rpm: int | None = None,
    tpm: int | None = None,
    max_inflight: int | None = None,
) -> tuple[Key, str]:
    """Returns the key and its secret, which is kept nowhere. A limit of 0 means none."""
    require(actor.administers_team(team), f"create keys for {team}")
    if team.disabled or team.org.disabled:
        raise ValidationError({"team": f"{team} is disabled."})
    if project and (project.team != team or project.disabled):
        raise ValidationError({"project": f"{team} has no active project of that name."})
    secret = credentials.new_secret(credentials.KEY_PREFIX)
    key = Key(team=team, project=project, owner=owner, name=name, secret_hash=credentials.digest(secret))
    key.rpm, key.tpm, key.max_inflight = rpm or None, tpm or None, max_inflight or None
    key.full_clean()
    key.save(force_insert=True)
    audit.record(actor, "key.created", key, within=team, after=_describe(key))
    return key, secret


@transaction.atomic
def revoke_key(actor: Actor, key: Key) -> None:
    require(actor.administers_team(key.team), "revoke this key")
    if Key.objects.filter(pk=key.pk, revoked_at=None).update(revoked_at=timezone.now()):
        audit.record(actor, "key.revoked", key, within=key.team, before=_describe(key))
        announce(Change("key", key.id))


def _describe(key: Key) -> dict[str, Any]:
    return {name: getattr(key, name) for name in ("name", "project", "owner", "rpm", "tpm", "max_inflight")}
