"""Sets allowlists of networks, a team's models, and the limits on its members' keys."""

from collections.abc import Sequence

from django.core.exceptions import ValidationError

from accounts import audit, rights
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.models import Key, Names, Organisation, Team
from accounts.models.keys import LIMITS
from accounts.services.base import check_active, locked_transaction
from llmflow.core import config
from llmflow.core.config import values
from llmflow.core.config.problems import suggestion

MAX_NETWORKS = 256
MEMBER_LIMITS = (*LIMITS, "max_keys")


def set_allowlist(actor: Actor, target: Organisation | Team | Key, cidrs: Sequence[str]) -> None:
    """An empty list lets every network call."""
    with locked_transaction(target):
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
    with locked_transaction(team):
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
    """Replaces all of `MEMBER_LIMITS` (absent or 0 means none), and lowers members' keys that exceed them."""
    with locked_transaction(team):
        rights.require(rights.may_configure_team(actor, team), f"set the members' limits of {team}")
        check_active(team)
        before = team.member_limits
        after = {name: limit for name, limit in limits.items() if limit}
        for name, limit in after.items():
            if name not in MEMBER_LIMITS or limit < 0:
                raise ValidationError({name: f"Give {', '.join(MEMBER_LIMITS)} as positive numbers."})
        if after != before:
            team.member_limits = after
            team.save(update_fields=["member_limits"])
            audit.record(actor, "team.member_limits_set", team, within=team, before=before, after=after)
            for key in team.keys.filter(revoked_at=None).exclude(owner=None).exclude(secret_hash=None):
                _lower_to_ceilings(actor, key)
            announce(Change("team", team.name))


def _lower_to_ceilings(actor: Actor, key: Key) -> None:
    before = {name: getattr(key, name) for name in LIMITS if key.exceeds_ceiling(name, getattr(key, name))}
    if after := {name: key.ceiling(name) for name in before}:
        Key.objects.filter(pk=key.pk).update(**after)
        audit.record(actor, "key.edited", key, within=key.team, before=before, after=after)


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
