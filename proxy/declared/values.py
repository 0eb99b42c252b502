"""The values of the file whose changes are audited."""

from decimal import Decimal
from typing import Any

from django.conf import settings
from django.utils.crypto import salted_hmac

from accounts import audit
from accounts.actor import Actor
from accounts.models import Organisation, Team
from accounts.models.names import KINDS, Names
from llmflow.core import secret_key
from llmflow.core.config import Config
from llmflow.core.config.schema import Model
from llmflow.core.config.secrets import read_secret

# Kind -> name -> attribute -> value, and "master_key" -> `master_key_values`. It is stored as JSON.
Values = dict[str, Any]

_PRICES = ("input_per_mtok", "cached_per_mtok", "output_per_mtok")
_AUDIO_PRICE = "audio_per_minute"
_BATCH_FACTOR = "batch_factor"
_MODEL_ATTRIBUTES = ("pool", "upstream_model", "context_length", "max_output_tokens", "kind")
# The attributes whose change has an action of its own. A change of any other is `KIND.changed`.
_ACTIONS = {"share": "share_changed", "weight": "weight_changed"} | dict.fromkeys(
    (*_PRICES, _AUDIO_PRICE, _BATCH_FACTOR), "price_changed"
)
# Engines' addresses are for gateway admins alone, so they get entries of their own.
_UPSTREAMS, _JOIN_NETWORKS = "upstreams", "join_networks"


def values_of(config: Config) -> Values:
    return {
        "org": {org.name: {"share": _number(org.share)} for org in config.orgs.values()},
        "team": {name: {"weight": _number(team.weight)} for name, team in config.teams.items()},
        "pool": {pool.name: {"capacity": pool.capacity} for pool in config.pools.values()},
        "model": {model.name: _model(model) for model in config.models.values()},
        "master_key": master_key_values(config),
    }


def master_key_values(config: Config) -> Values:
    """The fingerprint depends on the secret key, so that a reader of the log cannot test guesses with it."""
    fingerprint, key = None, settings.SECRET_KEY
    if config.master_key_file:
        master_key = read_secret(config.master_key_file, config)
        fingerprint = salted_hmac("llmflow.master-key", master_key, key, algorithm="sha256").hexdigest()[:16]
    return {"fingerprint": fingerprint, "secret_key": secret_key.fingerprint(key)}


def audit_changes(actor: Actor, before: Values, after: Values, names: Names, created: set[Any]) -> None:
    """`created` holds the kind and name of each account whose own entry has its values already."""
    for kind in KINDS:
        # A model that was merged into another has left the file, and the other's values count.
        old = {names.current(kind, name): values for name, values in before[kind].items()}
        old |= {name: values for name, values in before[kind].items() if name in after[kind]}
        for name in {**old, **after[kind]}:
            if old.get(name) != after[kind].get(name) and (kind, name) not in created:
                _audit(actor, kind, name, old.get(name, {}), after[kind].get(name, {}))
    audit_master_key(actor, before["master_key"], after["master_key"])


def audit_master_key(actor: Actor, before: Values, after: Values) -> None:
    """Under another secret key, the same master key has another fingerprint."""
    old, new = ({"fingerprint": values["fingerprint"]} for values in (before, after))
    if old != new and before["secret_key"] == after["secret_key"]:
        audit.record(actor, "master_key.changed", "master key", within=audit.ALL_ORGS, before=old, after=new)


def _audit(actor: Actor, kind: str, name: str, before: dict[str, Any], after: dict[str, Any]) -> None:
    within: Any = audit.ALL_ORGS
    if is_account := kind in ("org", "team"):
        within = (Organisation if kind == "org" else Team).objects.get(name=name)
    changed: dict[str, list[str]] = {}
    for attribute in {**before, **after}:
        if before.get(attribute) == after.get(attribute):
            continue
        if attribute in (_UPSTREAMS, _JOIN_NETWORKS):
            action = "upstreams_changed"
        elif is_account or (before and after):
            action = _ACTIONS.get(attribute, "changed")
        else:
            action = "added" if after else "removed"
        changed.setdefault(action, []).append(attribute)
    for action, attributes in changed.items():
        old, new = (
            {key: values.get(key) for key in attributes} if values else None for values in (before, after)
        )
        readers = None if action == "upstreams_changed" else within
        audit.record(actor, f"{kind}.{action}", name, within=readers, before=old, after=new)


def _model(model: Model) -> dict[str, Any]:
    return {
        **{price: _number(getattr(model.cost, price)) for price in _PRICES},
        **({} if model.cost.stated_audio is None else {_AUDIO_PRICE: _number(model.cost.stated_audio)}),
        **({} if model.cost.batch_factor == 1 else {_BATCH_FACTOR: _number(model.cost.batch_factor)}),
        **{attribute: getattr(model, attribute) for attribute in _MODEL_ATTRIBUTES},
        "class": model.service_class,
        "aliases": sorted(model.aliases) or None,
        "fallbacks": list(model.fallbacks) or None,
        "retires_at": model.retires_at and model.retires_at.isoformat(),
        "media_hosts": sorted(model.media_hosts) or None,
        _UPSTREAMS: sorted(upstream.base_url for upstream in model.upstreams.values()),
        _JOIN_NETWORKS: model.join and sorted(map(str, model.join.networks)),
    }


def _number(value: Decimal | float) -> str:
    """As text, which every database gives back unchanged, and in one spelling: 0.50 is no change from 0.5."""
    return f"{Decimal(str(value)).normalize():f}"
