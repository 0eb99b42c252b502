"""Whose each e-mail address is, and in which team a front end's calls for them count."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple, Self

from django.db.models import QuerySet

from accounts import held_roles
from accounts.callers import FrontEnd, Place, TeamTerms, terms_of
from accounts.models import Address, Names, Offboarding, Team, User
from accounts.models.keys import Reach
from accounts.roles import Role, ScopedRole
from llmflow.core import config
from llmflow.core.spelling import lower_case


class Person(NamedTuple):
    id: int
    is_out_of_service: bool
    # Those that let them make keys, the oldest first.
    roles: tuple[ScopedRole, ...]
    offboarded_from: frozenset[str]

    def is_barred_at(self, front_end: FrontEnd) -> bool:
        """Whether, with no team in its reach, they are refused rather than taken for a stranger."""
        left = self.offboarded_from
        has_left = bool(left) if front_end.reach == Reach.GATEWAY else front_end.team.org in left
        return self.is_out_of_service or has_left


class Holder(NamedTuple):
    """Someone who is said to have an address. Sorted, the one who is believed most comes first."""

    # Of how it is known: proven to the gateway, vouched for by one organisation, or only their name.
    doubt: int
    # Negative, so that the latest proof comes first.
    proven_at: float
    user_id: int
    # The only organisation in which it counts, or empty for all.
    valid_in: str
    # The organisation whose domain it is in, unless the address is proven to the gateway.
    domain_of: str

    def counts_in(self, org: str, front_ends_org: str) -> bool:
        """No organisation takes the addresses of another's domains, but at its own front end."""
        return self.valid_in in ("", org) and (org == front_ends_org or self.domain_of in ("", org))


class PersonBarred(Exception):
    """The address is that of someone who is disabled or offboarded."""


@dataclass
class Directory:
    # Those in service, by name.
    teams: dict[str, TeamTerms] = field(default_factory=dict)
    people: dict[int, Person] = field(default_factory=dict)
    holders: dict[str, list[Holder]] = field(default_factory=dict)
    addresses: dict[int, list[str]] = field(default_factory=dict)

    @classmethod
    def read(cls, user_ids: Collection[int] | None = None) -> Self:
        """Every team, and these people. With None, everyone."""
        return replace(cls.read_people(user_ids), teams=read_teams())

    @classmethod
    def read_people(cls, user_ids: Collection[int] | None) -> Self:
        users = User.objects.all() if user_ids is None else User.objects.filter(pk__in=user_ids)
        directory = cls(people={person.id: person for person in _people(users)})
        for address, holder in _holders(users):
            # Someone who was created between the two queries is left to the next read.
            if holder.user_id in directory.people:
                directory._add(address, holder)
        return directory

    def update(self, user_ids: Iterable[int], newer: Self) -> None:
        """Takes the result of `read_people(user_ids)`."""
        for user_id in user_ids:
            for address in self.addresses.pop(user_id, ()):
                if others := [each for each in self.holders.pop(address, ()) if each.user_id != user_id]:
                    self.holders[address] = others
        self.people |= newer.people
        for address, holders in newer.holders.items():
            for holder in holders:
                self._add(address, holder)

    def find(self, address: str, front_end: FrontEnd) -> Place:
        """Raises `PersonBarred`."""
        out_of_reach, own_org = [], front_end.team.org
        for holder in self.holders.get(address, ()):
            if not holder.counts_in(own_org, own_org) and not (
                front_end.reach == Reach.GATEWAY and holder.counts_in(holder.valid_in, own_org)
            ):
                continue
            person = self.people[holder.user_id]
            for team in self.teams_of(person, front_end):
                if holder.counts_in(team.org, own_org):
                    return Place(team, person.id)
            out_of_reach.append(person.id)
        if self.bars_any(out_of_reach, front_end):
            raise PersonBarred
        return Place(front_end.team, None, tuple(out_of_reach))

    def bars_any(self, user_ids: Iterable[int], front_end: FrontEnd) -> bool:
        return any(self.people[user_id].is_barred_at(front_end) for user_id in user_ids)

    def teams_of(self, person: Person, front_end: FrontEnd) -> Iterator[TeamTerms]:
        """Where the front end may count them. The first is where it does."""
        if person.is_out_of_service:
            return
        own, names = front_end.team, [role.team for role in person.roles if role.team]
        teams = [own] if own.name in names else []
        if front_end.reach > Reach.TEAM:
            teams += [self.teams[name] for name in names if name in self.teams]
        if any(not role.team and role.org in ("", own.org) for role in person.roles):
            teams.append(own)
        for team in teams:
            is_in_reach = front_end.reach == Reach.GATEWAY or team.org == own.org
            if is_in_reach and team.org not in person.offboarded_from:
                yield team

    def _add(self, address: str, holder: Holder) -> None:
        self.holders[address] = sorted([*self.holders.get(address, ()), holder])
        self.addresses.setdefault(holder.user_id, []).append(address)


def read_teams() -> dict[str, TeamTerms]:
    names = Names.load()
    active = Team.objects.filter(disabled_at=None, org__disabled_at=None).select_related("org")
    return {team.name: terms_of(team, names) for team in active}


def read_user_ids() -> list[int]:
    return list(User.objects.order_by("pk").values_list("pk", flat=True))


def _people(users: QuerySet[User]) -> Iterator[Person]:
    held, offboarded = held_roles.roles_held(users.values_list("pk", flat=True)), defaultdict(set)
    for user, org in Offboarding.objects.in_force().filter(user__in=users).values_list("user", "org__name"):
        offboarded[user].add(org)
    for user, disabled_at, deactivated_at in users.values_list("pk", "disabled_at", "deactivated_at"):
        roles = tuple(
            role.scoped
            for role in held.get(user, ())
            if role.scoped.role not in (Role.VIEWER, Role.PROXY_VIEWER) and not role.has_lapsed
        )
        yield Person(user, bool(disabled_at or deactivated_at), roles, frozenset(offboarded.get(user, ())))


def _holders(users: QuerySet[User]) -> Iterator[tuple[str, Holder]]:
    org_of_domain = cache(lambda domain: config.current().org_of_address(f"@{domain}") or "")

    def domain_of(address: str) -> str:
        return org_of_domain(address.rpartition("@")[2])

    proven = Address.objects.filter(user__in=users).values_list("address", "user", "org__name", "proven_at")
    for address, user, org, proven_at in proven:
        doubt, domain = (1, domain_of(address)) if org else (0, "")
        yield address, Holder(doubt, -proven_at.timestamp(), user, org or "", domain)
    # Someone whom an admin created under their address may never have signed in.
    named = users.filter(name__contains="@", name_is_unproven=False)
    for name, user, org in named.values_list("name", "pk", "home_org__name"):
        yield lower_case(name), Holder(2, 0, user, org or "", domain_of(name))
