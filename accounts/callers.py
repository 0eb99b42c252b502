"""All that the inference path needs to know about a key. One query reads it for many keys."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from django.db.models import Q

from accounts import limit_levels
from accounts.limit_levels import Levels
from accounts.models import Key, Names, Team
from accounts.models.keys import Reach
from llmflow.core.addresses import IPAddress, is_within
from llmflow.core.config.values import Network, network

KEYS = Key.objects.select_related("team__org", "project", "owner")
HASH_FIELDS = ("secret_hash", "previous_secret_hash", "next_secret_hash")


class RateLimits(NamedTuple):
    rpm: int | None = None
    tpm: int | None = None
    max_inflight: int | None = None


# With the authority that set each.
LimitsByLevel = tuple[tuple[int, RateLimits], ...]


class Bucket(NamedTuple):
    """Rate limits, and the name under which their use is counted."""

    name: str
    limits: RateLimits
    # Whether all of a person's keys in the team draw from it.
    is_shared: bool = False
    # Set for a batch's lines, which leave half of each limit to other calls.
    leaves_half: bool = False

    @property
    def room(self) -> RateLimits:
        """How far a request may fill it. It refills at its whole limits all the same."""
        if not self.leaves_half:
            return self.limits
        return RateLimits(*(limit and max(1, limit // 2) for limit in self.limits))


class Ending(NamedTuple):
    """Why a secret no longer works. It goes into the record, and not to whoever sent the secret."""

    code: str
    reason: str


REVOKED = Ending("key_revoked", "The key had been revoked.")
DISABLED = Ending("key_revoked", "The key's owner, project, team or organisation was out of service.")
EXPIRED = Ending("key_expired", "The key had expired.")
ROTATED = Ending("key_rotated", "The key had been rotated, and the client sent the old secret.")


class TeamTerms(NamedTuple):
    """What holds for each member of a team."""

    id: int
    org: str
    name: str
    allowed_models: frozenset[str] | None
    allowlists: tuple[tuple[Network, ...], ...]
    member_limits: LimitsByLevel


@dataclass(frozen=True, slots=True)
class FrontEnd:
    """A key that acts for the people whom its requests name."""

    # The key's own.
    team: TeamTerms
    reach: Reach
    # Empty unless it has to sign for them.
    signing_secret: str = field(repr=False)


class Place(NamedTuple):
    """Where a front end's calls for an address count."""

    team: TeamTerms
    # None for someone who is unknown, or has no team in the front end's reach.
    user_id: int | None = None
    # In that case, the people who have the address all the same.
    out_of_reach: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Caller:
    key_id: str
    key_name: str = ""
    org: str
    team: str
    project: str = ""
    user_id: int | None = None
    limits: RateLimits = RateLimits()  # noqa: RUF009 - a named tuple is immutable.
    buckets: tuple[Bucket, ...] = ()
    tags: tuple[str, ...] = ()
    # None allows every model.
    allowed_models: frozenset[str] | None = None
    allowlists: tuple[tuple[Network, ...], ...] = ()
    # 0 once someone has ended the key or the secret, so that no clock has a say in that.
    valid_until: float = math.inf
    ending: Ending = EXPIRED
    # Empty unless the key is suspended.
    why_suspended: str = ""
    # Of the secret that was sent. Empty for an access token, and in the playground.
    secret_hash: str = field(default="", repr=False)
    front_end: FrontEnd | None = None
    # Set when a front end has named someone. It stands in for the `user_id` of one who is unknown.
    pseudonym: str = ""
    # The accounts behind the pseudonym that have no team in reach. Barring one ends the caller's requests.
    out_of_reach: tuple[int, ...] = ()

    @property
    def person(self) -> str:
        """The name under which the caller queues inside its team: a person's, or else the key's."""
        return (self.pseudonym or self.key_id) if self.user_id is None else f"user-{self.user_id}"

    def may_use(self, model: str) -> bool:
        return self.allowed_models is None or model in self.allowed_models

    def may_call_from(self, address: IPAddress | None) -> bool:
        return all(is_within(address, networks) for networks in self.allowlists)


def find_callers(secret_hashes: Collection[str]) -> dict[str, Caller]:
    """By hash, and with the secrets that have ended. Timing could reveal only a hash, never a secret."""
    held = Q(*((f"{column}__in", secret_hashes) for column in HASH_FIELDS), _connector=Q.OR)
    keys = list(KEYS.filter(held))
    names = Names.load() if any(key.allowed_models or key.team.allowed_models for key in keys) else None
    return {
        secret_hash: caller_with(key, secret_hash, names)
        for key in keys
        for column in HASH_FIELDS
        if (secret_hash := getattr(key, column)) in secret_hashes
    }


def caller_of(key: Key) -> Caller | None:
    """None for a key that is revoked, or that belongs to anything disabled."""
    caller = caller_with(key)
    return caller if caller.valid_until else None


def caller_with(key: Key, secret_hash: str = "", names: Names | None = None) -> Caller:
    """Whoever sends this secret, which the key has or once had."""
    team = key.team
    members = _by_level(limit_levels.over_members(team, key)) if key.owner_id else ()
    own = (Bucket(f"key-{level}:{key.id}", limits) for level, limits in _by_level(limit_levels.over_key(key)))
    caller = Caller(
        key_id=key.id,
        key_name=key.name,
        org=team.org.name,
        team=team.name,
        project=key.project.name if key.project else "",
        user_id=key.owner_id,
        limits=RateLimits(key.rpm, key.tpm, key.max_inflight),
        buckets=(*_member_buckets(team.pk, key.owner_id, members), *own),
        tags=tuple(key.tags),
        allowed_models=_in_both(_models_of(team, names), _models_of(key, names)),
        allowlists=_networks_in(team.org.allowlist, team.allowlist, key.allowlist),
        valid_until=key.expires_at.timestamp() if key.expires_at else math.inf,
        why_suspended=key.why_suspended,
        secret_hash=secret_hash,
        front_end=FrontEnd(terms_of(team, names), key.reach, key.signing_secret) if key.reach else None,
    )
    if key.revoked_at:
        return replace(caller, valid_until=0, ending=REVOKED)
    if any(account and account.disabled for account in (team.org, team, key.project, key.owner)):
        return replace(caller, valid_until=0, ending=DISABLED)
    if secret_hash in ("", key.secret_hash, key.next_secret_hash):
        return caller
    grace_end = _end_of_grace(key) if secret_hash == key.previous_secret_hash else 0
    if grace_end < caller.valid_until:
        return replace(caller, valid_until=grace_end, ending=ROTATED)
    return caller


def acting_for(key: Caller, place: Place, pseudonym: str) -> Caller:
    """A front end's caller for one person. What restricts the key holds as well as what restricts them."""
    team, user_id, out_of_reach = place
    is_own_team = team.name == key.team
    limits = zip(key.limits, *(limits for _, limits in team.member_limits), strict=True)
    return replace(
        key,
        org=team.org,
        team=team.name,
        project=key.project if is_own_team else "",
        user_id=user_id,
        pseudonym=pseudonym,
        out_of_reach=out_of_reach,
        limits=RateLimits(*(min(filter(None, values), default=None) for values in limits)),
        buckets=(*_member_buckets(team.id, user_id or pseudonym, team.member_limits), *key.buckets),
        allowed_models=_in_both(key.allowed_models, team.allowed_models),
        allowlists=key.allowlists if is_own_team else key.allowlists + team.allowlists,
    )


def terms_of(team: Team, names: Names | None) -> TeamTerms:
    return TeamTerms(
        id=team.pk,
        org=team.org.name,
        name=team.name,
        allowed_models=_models_of(team, names),
        allowlists=_networks_in(team.org.allowlist, team.allowlist),
        member_limits=_by_level(limit_levels.over_members(team)),
    )


def _by_level(levels: Levels) -> LimitsByLevel:
    return tuple((level, RateLimits(**limits)) for level, limits in levels.items())


def _member_buckets(team_id: int, person: int | str | None, levels: LimitsByLevel) -> Iterable[Bucket]:
    return (Bucket(f"member-{level}:{team_id}/{person}", limits, is_shared=True) for level, limits in levels)


def _models_of(holder: Team | Key, names: Names | None) -> frozenset[str] | None:
    """Under their former names too, which a replica that has not reloaded yet still uses."""
    if not holder.allowed_models:
        return None
    return frozenset((names or Names.load()).every("model", *holder.allowed_models))


def _in_both(one: frozenset[str] | None, other: frozenset[str] | None) -> frozenset[str] | None:
    if one is None:
        return other
    return one if other is None else one & other


def _networks_in(*allowlists: list[str]) -> tuple[tuple[Network, ...], ...]:
    return tuple(tuple(map(network, cidrs)) for cidrs in allowlists if cidrs)


def _end_of_grace(key: Key) -> float:
    """0 after a rotation that gave none."""
    ends_at = key.previous_expires_at
    return ends_at.timestamp() if ends_at and ends_at != key.rotated_at else 0
