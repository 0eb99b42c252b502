"""Takes in keys whose secrets were made elsewhere. Their terms bind everyone below a gateway admin.

Their limits are bounds and not granted limits, so the team's member limits hold beside them.
"""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime

from django.utils import timezone

from accounts import audit, held_roles, rights
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.models import Key
from accounts.models.keys import LIMITS, Authority
from accounts.services import bounds, restrictions
from accounts.services.base import check_active, check_limit, locked_as

AUDITED = ("project", "owner", "name", "expires_at", "allowed_models", *LIMITS)


def adopt_keys(actor: Actor, keys: Sequence[Key]) -> None:
    """Call it under the lock. One with a `suspension_note` is suspended, and one may have expired."""
    rights.require(rights.may_manage_orgs(actor), "import keys")
    held, events = held_roles.roles_held({key.owner_id for key in keys if key.owner_id}), []
    for key in keys:
        check_active(key.team)
        check_active(key.owner)
        for name in LIMITS:
            check_limit(name, limit := getattr(key, name))
            if key.exceeds_ceiling(name, limit):
                setattr(key, name, key.ceiling(name))
            elif limit != key.ceiling(name):
                bounds.note(actor, key, name, limit)
        bounds.note(actor, key, "expires_at", key.expires_at and key.expires_at.isoformat())
        bounds.note(actor, key, "models", key.allowed_models)
        if key.owner_id:
            key.required_access, key.role_problem, key.lapses_at = held_roles.check_owner_roles(
                held[key.owner_id], key.team.org.name, key.team.name, key.required_access
            )
        key.clean_fields(exclude={"team", "project", "owner"})
        after = {name: getattr(key, name) for name in AUDITED}
        events.append(audit.Event("key.imported", key, key.team, after=after))
        if key.suspension_note:
            key.suspended_at, key.suspended_by = timezone.now(), Authority.GATEWAY
            after = {"reason": key.suspended_for, "note": key.suspension_note}
            events.append(audit.Event("key.suspended", key, key.team, after=after))
        announce(Change("key", key.id))
    Key.objects.bulk_create(keys)
    audit.record_all(actor, events)


def tighten_key(
    actor: Actor, key: Key, *, limits: Mapping[str, int], expires_at: datetime | None, models: Sequence[str]
) -> list[str]:
    """Takes only what is stricter, and names that. `models` is a part of the key's list, or empty."""
    if not (limits or expires_at or models):
        return []
    with locked_as(actor, key) as actor:
        rights.require(rights.may_manage_orgs(actor), "import keys")
        before = {name: getattr(key, name) for name in (*LIMITS, "expires_at")}
        for name, limit in limits.items():
            check_limit(name, limit)
            setattr(key, name, min(limit, before[name] or limit))
            if limit < key.bounds.get(name, {}).get(str(Authority.GATEWAY), math.inf):
                bounds.note(actor, key, name, limit)
            if name in key.granted_limits:
                key.granted_limits[name] = min(limit, key.granted_limits[name] or limit)
        if expires_at and expires_at < (key.expires_at or datetime.max.replace(tzinfo=expires_at.tzinfo)):
            key.expires_at = expires_at
            bounds.note(actor, key, "expires_at", expires_at.isoformat())
        key.save(update_fields=[*before, "bounds", "granted_limits"])
        after = {name: getattr(key, name) for name, old in before.items() if getattr(key, name) != old}
        if after:
            old = {name: before[name] for name in after}
            audit.record(actor, "key.edited", key, within=key.team, before=old, after=after)
        announce(Change("key", key.id))
        if models:
            restrictions.set_models(actor, key, models)
        return [*after, *(["models"] if models else [])]
