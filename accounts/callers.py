"""All that the inference path needs to know about a key, read in one query."""

import ipaddress
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from django.db.models import Q

from accounts.models import Key, Names
from llmflow.core.addresses import IPAddress, is_within
from llmflow.core.config.values import Network


class RateLimits(NamedTuple):
    rpm: int | None = None
    tpm: int | None = None
    max_inflight: int | None = None


class Bucket(NamedTuple):
    """Rate limits, and the name under which their use is counted."""

    name: str
    limits: RateLimits
    # Whether all of a person's keys in the team draw from it.
    is_shared: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Caller:
    key_id: str
    org: str
    team: str
    project: str = ""
    user_id: int | None = None
    limits: RateLimits = RateLimits()  # noqa: RUF009 - a named tuple is immutable.
    buckets: tuple[Bucket, ...] = ()
    tags: tuple[str, ...] = ()
    allowed_models: frozenset[str] = frozenset()
    allowlists: tuple[tuple[Network, ...], ...] = ()
    valid_until: float = math.inf
    # Empty unless the key is suspended.
    why_suspended: str = ""

    @property
    def person(self) -> str:
        """The name under which the caller queues inside its team: the key's owner, or else the key."""
        return self.key_id if self.user_id is None else f"user-{self.user_id}"

    def may_use(self, model: str) -> bool:
        return not self.allowed_models or model in self.allowed_models

    def may_call_from(self, address: IPAddress | None) -> bool:
        return all(is_within(address, networks) for networks in self.allowlists)


def find_caller(secret_hash: str) -> Caller | None:
    """The lookup need not take constant time: its timing could reveal only a hash, never a secret."""
    held = Q(secret_hash=secret_hash) | Q(previous_secret_hash=secret_hash) | Q(next_secret_hash=secret_hash)
    key = Key.objects.select_related("team__org", "project", "owner").filter(held).first()
    if key is None or (caller := caller_of(key)) is None:
        return None
    if key.previous_expires_at and secret_hash == key.previous_secret_hash:
        return replace(caller, valid_until=min(caller.valid_until, key.previous_expires_at.timestamp()))
    return caller


def caller_of(key: Key) -> Caller | None:
    """None for a key that is revoked, or that belongs to anything disabled."""
    team = key.team
    accounts = (team.org, team, key.project, key.owner)
    if key.revoked_at or any(account and account.disabled for account in accounts):
        return None
    allowlists = (team.org.allowlist, team.allowlist, key.allowlist)
    # Under their former names too, which a replica that has not reloaded yet still uses.
    models = Names.load().every("model", *team.allowed_models) if team.allowed_models else ()
    return Caller(
        key_id=key.id,
        org=team.org.name,
        team=team.name,
        project=key.project.name if key.project else "",
        user_id=key.owner_id,
        limits=RateLimits(key.rpm, key.tpm, key.max_inflight),
        buckets=_buckets_of(key),
        tags=tuple(key.tags),
        allowed_models=frozenset(models),
        allowlists=tuple(tuple(map(ipaddress.ip_network, cidrs)) for cidrs in allowlists if cidrs),
        valid_until=key.expires_at.timestamp() if key.expires_at else math.inf,
        why_suspended=key.why_suspended,
    )


def _buckets_of(key: Key) -> tuple[Bucket, ...]:
    """What an admin allows is counted apart from what the owner chose, so no edit or new key refills it."""
    members: dict[str, int] = {}
    granted: dict[str, int] = {}
    own: dict[str, int] = {}
    for name in RateLimits._fields:
        limit, ceiling = getattr(key, name), None if key.is_synthetic else key.ceiling(name)
        if ceiling:
            (granted if name in key.granted_limits else members)[name] = ceiling
        if limit and (not ceiling or limit < ceiling):
            own[name] = limit
    buckets = (
        Bucket(f"member:{key.team_id}/{key.owner_id}", RateLimits(**members), is_shared=True),
        Bucket(f"granted:{key.id}", RateLimits(**granted)),
        Bucket(f"key:{key.id}", RateLimits(**own)),
    )
    return tuple(bucket for bucket in buckets if any(bucket.limits))
