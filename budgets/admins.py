"""Who administers a budget, and which of them may raise it."""

from collections import defaultdict
from collections.abc import Collection

from django.db.models import Q

from accounts import held_roles, rights
from accounts.actor import Actor
from accounts.models import RoleBinding, User
from accounts.models.keys import Authority
from accounts.roles import Role
from budgets.models import Budget, Period, ScopeKind

# What the functions here and in `budgets.wording` read of a budget, for `select_related`.
RELATED = ("org", "team__org", "user", "key__owner")

_SET_BY: dict[str, Authority] = {
    ScopeKind.ORG: Authority.GATEWAY,
    ScopeKind.TAG: Authority.GATEWAY,
    ScopeKind.TEAM: Authority.ORG,
}


def authority_of(actor: Actor, budget: Budget) -> int:
    """0 for someone who is no admin above it."""
    return rights.admin_authority(actor, budget.team or budget.org) or 0


def may_raise(actor: Actor, budget: Budget) -> bool:
    return authority_of(actor, budget) >= authority_to_raise([budget])[budget.pk]


def authority_to_raise(budgets: Collection[Budget]) -> dict[int, Authority]:
    """What `increase_budget` will ask of an admin, by each budget's primary key, in one query."""
    teams = {budget.team_id for budget in budgets if budget.kind == ScopeKind.USER}
    funded = {budget.scope for budget in budgets if budget.is_grant}
    beside = defaultdict(list)
    for other in Budget.objects.filter(
        Q(kind=ScopeKind.MEMBERS, team__in=teams) | Q(scope__in=funded, period=Period.ONCE, default=None)
    ):
        beside[other.team_id if other.kind == ScopeKind.MEMBERS else other.scope].append(other)
    needed = {}
    for budget in budgets:
        others = beside[budget.scope] + (beside[budget.team_id] if budget.kind == ScopeKind.USER else [])
        binding = [
            other
            for other in [budget, *others]
            if (other.model, other.label) == (budget.model, budget.label)
            or (other.is_grant and budget.is_grant)
        ]
        bound_by = [int(level) for other in binding for level in other.bounds.get("limit", {})]
        needed[budget.pk] = Authority(max([_SET_BY.get(budget.kind, Authority.TEAM), *bound_by]))
    return needed


class Admins:
    """The admins above some budgets, also those who are so by a group. It reads them all at once."""

    def __init__(self, budgets: Collection[Budget]) -> None:
        self.needed = authority_to_raise(budgets)
        teams = {budget.team for budget in budgets if budget.team}
        orgs = {budget.org for budget in budgets if budget.org} | {team.org for team in teams}
        over = Q(team__in=teams) | Q(org__in=orgs) | Q(role=Role.PROXY_ADMIN)
        stored = RoleBinding.objects.filter(over, role__in=held_roles.ADMIN_ROLES).values("user")
        found = Q(pk__in=stored) | Q(pk__in=held_roles.in_groups_of_admins())
        people = list(User.objects.filter(found, disabled_at=None, deactivated_at=None).order_by("name"))
        held = held_roles.roles_held([user.pk for user in people])
        self._actors = [
            Actor(roles, user.pk, user.name, user, "system", "")
            for user in people
            if (roles := frozenset(role.scoped for role in held[user.pk] if not role.has_lapsed))
        ]

    def of(self, budget: Budget, at_least: int = Authority.TEAM) -> dict[int, list[User]]:
        """By the authority that they have over the budget, the nearest first."""
        levels = defaultdict(list)
        for actor in self._actors:
            if actor.user and (level := authority_of(actor, budget)) >= at_least:
                levels[level].append(actor.user)
        return dict(sorted(levels.items()))

    def deciders_of(self, budget: Budget) -> dict[int, list[User]]:
        """Like `of`, for those who may raise it."""
        return self.of(budget, self.needed[budget.pk])
