"""A team's default budgets. Each person gets a copy, so that its spend, increase and alerts are theirs."""

from collections.abc import Collection
from typing import Any

from django.db.models import Q
from django.utils import timezone

from accounts.changes import Change, announce
from accounts.models import Names, RoleBinding, Team, User
from accounts.roles import Role
from accounts.services.base import locked_transaction
from budgets.models import Budget, ScopeKind
from budgets.reports.scope_spend import with_spend

TERMS = ("period", "max_cost", "soft_limit", "starts_at", "ends_at")
# A front end can name any number of people who have no account, and every replica keeps each copy in memory.
MAX_COPIES_WITHOUT_ACCOUNT = 10_000


def hand_out(team: Team, people: Collection[str] | None = None) -> None:
    """Gives each default that they lack to the people, or to all members and owners of keys in the team.

    Call it under the lock. A person is given as the end of their scope, which is an ID or a pseudonym.
    Someone's own budget with the same model and label stands in for the default.
    """
    if not (defaults := list(team.budgets.filter(kind=ScopeKind.MEMBERS))):
        return
    present = team.budgets.filter(kind=ScopeKind.USER)
    if people is None:
        members = RoleBinding.objects.filter(team=team, role=Role.MEMBER).values("user")
        known = Q(pk__in=members) | Q(pk__in=team.keys.filter(revoked_at=None).values("owner"))
        pseudonyms = []
    else:
        known = Q(pk__in=[person for person in people if person.isdigit()])
        if pseudonyms := [person for person in people if not person.isdigit()]:
            pseudonyms = pseudonyms[: _make_room(team, len(pseudonyms) * len(defaults)) // len(defaults)]
        present = present.filter(scope__in=[f"user:{team.name}/{person}" for person in people])
    users: dict[str, int | None] = {f"user:{team.name}/{person}": None for person in pseudonyms}
    users |= {f"user:{team.name}/{pk}": pk for pk in User.objects.filter(known).values_list("pk", flat=True)}
    covered = set(present.values_list("scope", "model", "label"))
    copies = [
        Budget(
            kind=ScopeKind.USER,
            scope=scope,
            team=team,
            user_id=user_id,
            default=default,
            model=default.model,
            label=default.label,
            **terms_of(default),
        )
        for scope, user_id in users.items()
        for default in defaults
        if (scope, default.model, default.label) not in covered
    ]
    Budget.objects.bulk_create(copies, batch_size=500)


def _make_room(team: Team, wanted: int) -> int:
    """Says how many more copies fit for people with no account. An unused one can be made again."""
    theirs, now = Budget.objects.filter(team=team, kind=ScopeKind.USER, user=None), timezone.now()
    if theirs.count() + wanted > MAX_COPIES_WITHOUT_ACCOUNT:
        unraised = theirs.exclude(default=None).exclude(increase_expires_at__gt=now)
        unused = with_spend(unraised, now).filter(Q(spent=0))
        if theirs.filter(pk__in=unused.values("pk")).delete()[0]:
            announce(Change("budget", None))
    return max(0, MAX_COPIES_WITHOUT_ACCOUNT - theirs.count())


def cover_newcomers(scopes: Collection[str]) -> None:
    """For people who came after their team's default was set, on their first request."""
    people: dict[str, list[str]] = {}
    with locked_transaction():
        names = Names.load()
        for scope in scopes:
            team_name, _, person = scope.removeprefix("user:").partition("/")
            people.setdefault(names.current("team", team_name), []).append(person)
        for team in Team.objects.filter(name__in=people):
            hand_out(team, people[team.name])


def terms_of(budget: Budget) -> dict[str, Any]:
    return {name: getattr(budget, name) for name in TERMS}
