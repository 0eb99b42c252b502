"""Sets allowlists of networks, lists of models, and the limits on its members' keys."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from django.core.exceptions import ValidationError
from django.db.models import Q, QuerySet

from accounts import audit, rights
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.models import Key, Names, Organisation, Team
from accounts.models.keys import LIMITS, Authority, KeyQuerySet
from accounts.services import bounds
from accounts.services.base import BATCH_SIZE, check_active, check_limit, in_batches, locked_as
from accounts.services.keys import check_changeable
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
        bound = bounds.above(actor, target, "allowlist")
        if bound and not _lie_within(after["cidrs"], bound.value):
            raise bound.refusal("cidrs")
        if bounds.note(actor, target, "allowlist", after["cidrs"]) or after != before:
            target.allowlist = after["cidrs"]
            _save(actor, target, "allowlist", "allowlist_set", before, after)


def set_models(actor: Actor, holder: Team | Key, names: Sequence[str]) -> None:
    """An empty list allows every model, or all of a key's team's. An alias is stored as its model."""
    with locked_as(actor, holder) as actor:
        if isinstance(holder, Key):
            check_changeable(holder, rights.may_edit_key(actor, holder), "choose the models of this key")
        else:
            rights.require(rights.may_configure_team(actor, holder), f"choose the models of {holder}")
            check_active(holder)
        before = {"models": holder.allowed_models}
        after = {"models": sorted({_model_name(name, holder) for name in names})}
        bound = bound_on_models(actor, holder)
        if bound and not (names and set(after["models"]) <= set(bound.value)):
            raise bound.refusal("models")
        if bounds.note(actor, holder, "models", after["models"]) or after != before:
            holder.allowed_models = after["models"]
            _save(actor, holder, "allowed_models", "models_set", before, after)


def bound_on_models(actor: Actor, holder: Team | Key) -> bounds.Bound | None:
    """A key's owner can only shorten its list, as they can only shorten its life."""
    if isinstance(holder, Key) and holder.allowed_models and not bounds.authority(actor, holder):
        return bounds.Bound(Authority(holder.set_by("models")), holder.allowed_models)
    return bounds.above(actor, holder, "models")


def set_member_limits(actor: Actor, team: Team, **limits: int | None) -> None:
    """Replaces all of `MEMBER_LIMITS`, and lowers members' keys that exceed them, but for the exceptions.

    One that is absent returns to its bound from above, or else is lifted.
    """
    with locked_as(actor, team) as actor:
        rights.require(rights.may_configure_team(actor, team), f"set the members' limits of {team}")
        check_active(team)
        before = team.member_limits
        after = {name: limit for name, limit in limits.items() if limit is not None}
        for name, limit in after.items():
            if name not in MEMBER_LIMITS:
                raise ValidationError({name: f"Give {', '.join(MEMBER_LIMITS)} as positive numbers."})
            check_limit(name, limit)
        binds_anew = False
        for name in MEMBER_LIMITS:
            binds_anew |= bounds.note(actor, team, name, after.get(name))
            bound = bounds.above(actor, team, name)
            if bound and after.setdefault(name, bound.value) > bound.value:
                raise bound.refusal(name)
        if binds_anew or after != before:
            team.member_limits = after
            team.save(update_fields=["member_limits", "bounds"])
            audit.record(actor, "team.member_limits_set", team, within=team, before=before, after=after)
            in_batches(partial(lower_keys, actor, team))


def change_member_limits(actor: Actor, team: Team, **changes: int | None) -> None:
    """Keeps those that are not given."""
    with locked_as(actor, team) as actor:
        set_member_limits(actor, team, **team.member_limits | changes)


def granted_keys(team: Team) -> KeyQuerySet:
    """The members' live keys on which an admin has set a limit, in place of the members' one."""
    owned = Key.objects.filter(team=team).live().exclude(owner=None).exclude(secret_hash=None)
    return owned.filter(granted_limits__has_any_keys=LIMITS)


def exceptions(team: Team) -> KeyQuerySet:
    """Those of `granted_keys` that may exceed one of the members' limits."""
    over = Q(pk__in=[])
    for name in team.member_limits.keys() & LIMITS:
        granted = f"granted_limits__{name}"
        over |= Q((granted, None)) | Q((f"{granted}__gt", team.member_limits[name]))
    return granted_keys(team).filter(over)


def end_exceptions(actor: Actor, team: Team) -> None:
    """Brings those keys down to the members' limits, which they follow from then on."""
    with locked_as(actor, team) as actor:
        rights.require(rights.may_configure_team(actor, team), f"set the members' limits of {team}")
        check_active(team)
        in_batches(partial(_end_some_exceptions, actor, team))


def _end_some_exceptions(actor: Actor, team: Team) -> bool:
    team.refresh_from_db()
    keys, events = list(exceptions(team)[:BATCH_SIZE]), []
    for key in keys:
        before = {name: getattr(key, name) for name in key.exceptions}
        for name, limit in before.items():
            del key.granted_limits[name]
            if key.exceeds_ceiling(name, limit):
                setattr(key, name, key.ceiling(name))
        key.save(update_fields=[*LIMITS, "granted_limits"])
        events.append(
            audit.Event("key.edited", key, team, before, {name: getattr(key, name) for name in before})
        )
    audit.record_all(actor, events)
    announce(Change("team", team.name))
    return len(keys) == BATCH_SIZE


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


def _save(
    actor: Actor,
    holder: Organisation | Team | Key,
    field: str,
    action: str,
    before: dict[str, list[str]],
    after: dict[str, list[str]],
) -> None:
    holder.save(update_fields=[field, "bounds"])
    within = holder.team if isinstance(holder, Key) else holder
    audit.record(actor, f"{holder.kind}.{action}", holder, within=within, before=before, after=after)
    announce(Change(holder.kind, str(holder)))


def _networks(cidrs: Sequence[str]) -> list[str]:
    if len(cidrs) > MAX_NETWORKS:
        raise ValidationError({"cidrs": f"List {MAX_NETWORKS} networks at most."})
    return list(dict.fromkeys(map(_network, cidrs)))


def _network(cidr: str) -> str:
    try:
        return str(values.network(cidr))
    except ValueError as error:
        raise ValidationError({"cidrs": f"{cidr[:64]!r} {error}."}) from None


def _lie_within(cidrs: Sequence[str], allowed: Sequence[str]) -> bool:
    """An empty list stands for every network."""
    outer = [values.network(cidr) for cidr in allowed]
    return bool(cidrs) and all(
        any(inner[0] in network and inner[-1] in network for network in outer)
        for inner in map(values.network, cidrs)
    )


def _model_name(name: str, holder: Team | Key) -> str:
    known = config.current().model_names
    current = Names.load().current("model", known[name]) if name in known else name
    # A model that is no longer allowed or configured may stay, so that editing the rest does not fail.
    if current in holder.allowed_models:
        return current
    if isinstance(holder, Key) and (of_team := holder.team.allowed_models):
        if current not in of_team:
            raise ValidationError({"models": f"{holder.team} may use only {', '.join(of_team)}."})
    elif name not in known:
        raise ValidationError({"models": f"There is no model {name[:200]!r}{suggestion(name, known) or '.'}"})
    return current
