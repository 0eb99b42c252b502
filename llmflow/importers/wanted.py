"""What a source holds, in llmflow's terms. Its parts refer to each other by the source's own IDs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

# None allows every model, and an empty set none.
Models = frozenset[str] | None
# Some of a key's `LIMITS`.
Limits = Mapping[str, int]


def in_all(*lists: Models) -> Models:
    stated = [models for models in lists if models is not None]
    return frozenset.intersection(*stated) if stated else None


def lowest(*limits: Limits) -> dict[str, int]:
    names = {name for some in limits for name in some}
    return {name: min(some[name] for some in limits if name in some) for name in sorted(names)}


@dataclass(frozen=True)
class WantedOrg:
    name: str
    # The operator named it, so it is neither created nor remembered.
    is_chosen: bool = False


@dataclass(frozen=True)
class WantedTeam:
    name: str
    org: str
    models: Models = None
    member_limits: Limits = field(default_factory=dict)
    # The source has no such team, so another installation's may have the same ID.
    is_made_up: bool = False


class WantedProject(NamedTuple):
    name: str
    team: str


class WantedRole(NamedTuple):
    person: str
    role: str
    org: str = ""
    team: str = ""


@dataclass(frozen=True, kw_only=True)
class WantedKey:
    name: str
    # What the report calls it.
    title: str
    team: str
    project: str = ""
    owner: str = ""
    # What it may use under every list, its team's included.
    models: Models = None
    # If not, it follows its team's list as that changes.
    has_own_list: bool = False
    limits: Limits = field(default_factory=dict)
    expires_at: datetime | None = None
    # Why it must not work. Empty if it may.
    stop: str = ""


class Scope(NamedTuple):
    """A budget's. `id` is that of the team for the kinds `user` and `members`."""

    kind: str
    id: str
    person: str = ""


@dataclass(frozen=True, kw_only=True)
class WantedBudget:
    """Amounts are GPU-hours. With the period `once`, it is a grant."""

    label: str
    model: str = ""
    period: str
    max_cost: Decimal
    soft_limit: Decimal | None = None
    spent: Decimal = Decimal(0)
    # A member's copy of their team's default, which is here for what they have spent.
    is_default: bool = False


@dataclass
class Wanted:
    program: str
    # Tells installations of the program apart. If empty, what it shares with an earlier import does.
    installation: str = ""
    # Whether a team may be the one of that name which has keys already.
    joins_teams_with_keys: bool = False
    # Whether a name that is no address may be that of someone here, who then gets its roles and keys.
    joins_people_by_any_name: bool = False
    # The IP addresses from which its teams may call. None allows any.
    addresses: frozenset[str] | None = None
    orgs: dict[str, WantedOrg] = field(default_factory=dict)
    teams: dict[str, WantedTeam] = field(default_factory=dict)
    projects: dict[str, WantedProject] = field(default_factory=dict)
    # Each one's name. No two fold alike.
    people: dict[str, str] = field(default_factory=dict)
    roles: list[WantedRole] = field(default_factory=list)
    # By the SHA-256 of the secret.
    keys: dict[str, WantedKey] = field(default_factory=dict)
    budgets: dict[Scope, list[WantedBudget]] = field(default_factory=dict)
