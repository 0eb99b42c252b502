"""Keeps the roles of people whom SCIM manages in step with the groups that they are in.

A change sets `roles_due` on the users whom it may affect, in its own transaction. Their roles are then
adjusted in batches, each under the accounts' lock. So several replicas can do this at once, and what a
crash leaves undone is finished after the next change or at the next start.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from django.db.models import QuerySet

from accounts.actor import Actor
from accounts.identity import reach
from accounts.models import Names, Offboarding, RoleBinding, Team
from accounts.models.leavers import Barred
from accounts.scim import nesting
from accounts.scim.access import provider_actor
from accounts.scim.models import Resource, ResourceKind, chunks, without_case
from accounts.services import provider_groups, roles
from accounts.services.base import locked_transaction
from llmflow.core.config import Config

logger = logging.getLogger(__name__)

SCIM = RoleBinding.Source.SCIM
BATCH_SIZE = 25
# The pause after a batch, as a fraction of its duration, so that other writers and streams can run.
PAUSE_RATIO = 0.25


class TeamRole(NamedTuple):
    role: str
    team: Team


# The ID of the organisation whose token sent a group, or None, and the group's name -> the roles it gives.
Rules = dict[tuple[int | None, str], set[TeamRole]]


def reconcile_all(config: Config) -> None:
    """Checks everyone's roles, at start-up and on reload. It writes nothing if they are all correct."""
    rules = _rules(config, warn=True)
    wanted = {
        (user, role, team.pk)
        for group, granted in rules.items()
        for user in _active_users_in(*group)
        for role, team in granted
    }
    barred = set(Offboarding.objects.in_force().values_list("user__provisioned", "org__teams"))
    wanted = {(user, role, team) for user, role, team in wanted if (user, team) not in barred}
    bindings = RoleBinding.objects.filter(source=SCIM, user__provisioned__isnull=False)
    held = set(bindings.values_list("user__provisioned", "role", "team"))
    for chunk in chunks({user for user, _, _ in wanted ^ held}):
        mark(Resource.objects.filter(pk__in=chunk))
    catch_up(provider_actor(), config)


def mark(resources: QuerySet[Resource]) -> None:
    resources.filter(kind=ResourceKind.USER).update(roles_due=True)


def mark_members(groups: Iterable[int]) -> None:
    for chunk in chunks(nesting.groups_within(groups)):
        mark(Resource.objects.members_of(chunk))


def catch_up(actor: Actor, config: Config) -> None:
    """Adjusts all roles that are due. Call it outside any transaction, so that batches release the lock."""
    while Resource.objects.filter(roles_due=True).exists():
        started = time.monotonic()
        if adjust_batch(actor, config):
            time.sleep((time.monotonic() - started) * PAUSE_RATIO)


def adjust_batch(actor: Actor, config: Config) -> bool:
    """Adjusts one batch of users' roles, and returns whether more may be due."""
    with locked_transaction():
        due = list(
            Resource.objects.filter(roles_due=True).order_by("pk").values_list("pk", flat=True)[:BATCH_SIZE]
        )
        if due:
            _adjust(actor, due, _rules(config))
            Resource.objects.filter(pk__in=due).update(roles_due=False)
    return len(due) == BATCH_SIZE


def _adjust(actor: Actor, users: list[int], rules: Rules) -> None:
    groups = nesting.names_of_groups_above(users)
    resources = Resource.objects.select_related("person", "org").in_bulk(users)
    people = {pk: user.person for pk, user in resources.items() if user.person}
    barred = Barred.of_each([person.pk for person in people.values()])
    held = defaultdict(set)
    for binding in RoleBinding.objects.filter(source=SCIM, user__in=people.values()).select_related("team"):
        if binding.team:
            held[binding.user_id].add(TeamRole(binding.role, binding.team))
    for user, person in people.items():
        names = set() if person.disabled else groups[user]
        org_id = resources[user].org_id
        given = {granted for name in names for granted in rules.get((org_id, name.removeprefix("/")), ())}
        wanted = {granted for granted in given if granted.team.name not in barred[person.pk].teams}
        if (missing := wanted - held[person.pk]) and reach.controls(resources[user].org, person):
            for role, team in missing:
                roles.grant_role(actor, person, role, team, source=SCIM)
        # Last, so that exchanging one role for another suspends no key.
        for role, team in held[person.pk] - wanted:
            # A role whose block has left the file says nothing about the person's groups.
            if any((role, team) in granted for (giver, _), granted in rules.items() if giver == org_id):
                provider_groups.withdraw(person, role, team)
            roles.remove_role(actor, person, role, team, source=SCIM)


def _rules(config: Config, *, warn: bool = False) -> Rules:
    """Keycloak writes a group as a path, so a leading slash is dropped."""
    names = Names.load()
    mappings = [
        (names.current("org", org), names.applied_to(mapping))
        for org, scim in config.scim_blocks.items()
        for mapping in scim.groups.values()
    ]
    usable = Team.objects.filter(disabled_at=None, org__disabled_at=None)
    teams = usable.select_related("org").in_bulk({each.team for _, each in mappings}, field_name="name")
    rules: Rules = defaultdict(set)
    for org, mapping in mappings:
        if (team := teams.get(mapping.team)) and org in ("", team.org.name):
            group = team.org_id if org else None, without_case(mapping.name).removeprefix("/")
            rules[group].add(TeamRole(mapping.role, team))
        elif warn:
            fault = f"not in {org}" if team else "missing or disabled"
            logger.warning("SCIM group %r gives no role: team %s is %s", mapping.name, mapping.team, fault)
    return rules


def _active_users_in(org_id: int | None, name: str) -> set[int]:
    named = Resource.objects.filter(org=org_id, kind=ResourceKind.GROUP, folded_name__in=[name, f"/{name}"])
    users = Resource.objects.filter(kind=ResourceKind.USER)
    active = users.filter(person__disabled_at=None, person__deactivated_at=None)
    return {
        user
        for chunk in chunks(nesting.groups_within(named.values_list("pk", flat=True)))
        for user in active.members_of(chunk).values_list("pk", flat=True)
    }
