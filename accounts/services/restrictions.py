"""Sets allowlists of networks, a team's models, and the limits on its members' keys."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from django.core.exceptions import ValidationError
from django.db.models import Q, QuerySet

from accounts import audit, rights
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.models import Key, Names, Organisation, Team
from accounts.models.keys import LIMITS
from accounts.services.base import BATCH_SIZE, check_active, check_limit, in_batches, locked_as
from llmflow.core import config
from llmflow.core.config import values
from llmflow.core.config.problems import suggestion

MAX_NETWORKS = 256
MEMBER_LIMITS = (*LIMITS, "max_keys")


def set_allowlist(actor: Actor, target: Organisation | Team | Key, cidrs: Sequence[str]) -> None:
    """An empty list lets every network call."""
    with locked_as(actor, target) as actor:
        rights.require(rights.may_set_allowlist(actor, target), f"set the allowlist of {target}")
        before, after = {"cidrs": target.allowlist}, {"cidrs": _networks(cidrs)}
        if after != before:
            target.allowlist = after["cidrs"]
            target.save(update_fields=["allowlist"])
            within = target.team if isinstance(target, Key) else target
            action = f"{target.kind}.allowlist_set"
            audit.record(actor, action, target, within=within, before=before, after=after)
            announce(Change(target.kind, str(target)))


def set_models(actor: Actor, team: Team, names: Sequence[str]) -> None:
    """An empty list allows every model. An alias is stored as the model that it names."""
    with locked_as(actor, team) as actor:
        rights.require(rights.may_configure_team(actor, team), f"choose the models of {team}")
        check_active(team)
        before = {"models": team.allowed_models}
        after = {"models": sorted({_model_name(name, team) for name in names})}
        if after != before:
            team.allowed_models = after["models"]
            team.save(update_fields=["allowed_models"])
            audit.record(actor, "team.models_set", team, within=team, before=before, after=after)
            announce(Change("team", team.name))


def set_member_limits(actor: Actor, team: Team, **limits: int | None) -> None:
    """Replaces all of `MEMBER_LIMITS` (absent means none), and lowers members' keys that exceed them."""
    with locked_as(actor, team) as actor:
        rights.require(rights.may_configure_team(actor, team), f"set the members' limits of {team}")
        check_active(team)
        before = team.member_limits
        after = {name: limit for name, limit in limits.items() if limit is not None}
        for name, limit in after.items():
            if name not in MEMBER_LIMITS:
                raise ValidationError({name: f"Give {', '.join(MEMBER_LIMITS)} as positive numbers."})
            check_limit(name, limit)
        if after != before:
            team.member_limits = after
            team.save(update_fields=["member_limits"])
            audit.record(actor, "team.member_limits_set", team, within=team, before=before, after=after)
            in_batches(partial(lower_keys, actor, team))


def keys_over_member_limits(team: Team) -> QuerySet[Key]:
    over = Q(pk__in=[])
    for name in team.member_limits.keys() & LIMITS:
        is_higher = Q((name, None)) | Q((f"{name}__gt", team.member_limits[name]))
        over |= is_higher & ~Q(granted_limits__has_key=name)
    return team.keys.filter(over, revoked_at=None).exclude(owner=None).exclude(secret_hash=None)


def lower_keys(actor: Actor, team: Team) -> bool:
    """A `Batch` that brings members' keys down to the team's member limits."""
    team.refresh_from_db()
    keys, events = list(keys_over_member_limits(team)[:BATCH_SIZE]), []
    alike = defaultdict(list)
    for key in keys:
        limits = {name: getattr(key, name) for name in LIMITS}
        before = {name: limit for name, limit in limits.items() if key.exceeds_ceiling(name, limit)}
        after = {name: key.ceiling(name) for name in before}
        alike[tuple(after.items())].append(key.pk)
        events.append(audit.Event("key.edited", key, team, before, after))
    for lowered, ids in alike.items():
        Key.objects.filter(pk__in=ids).update(**dict(lowered))
    audit.record_all(actor, events)
    announce(Change("team", team.name))
    return len(keys) == BATCH_SIZE


def _networks(cidrs: Sequence[str]) -> list[str]:
    if len(cidrs) > MAX_NETWORKS:
        raise ValidationError({"cidrs": f"List {MAX_NETWORKS} networks at most."})
    try:
        networks = values.list_of(values.network)(list(cidrs))
    except ValueError as error:
        raise ValidationError({"cidrs": f"{error}."}) from None
    return list(dict.fromkeys(map(str, networks)))


def _model_name(name: str, team: Team) -> str:
    known = config.current().model_names
    if name in known:
        return Names.load().current("model", known[name])
    # A model that is no longer configured may stay on the list, so that editing the rest does not fail.
    if name in team.allowed_models:
        return name
    raise ValidationError({"models": f"There is no model {name[:200]!r}{suggestion(name, known) or '.'}"})
