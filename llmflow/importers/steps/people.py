"""People and their roles."""

from collections import defaultdict
from itertools import count

from accounts.models import Offboarding, Organisation, RoleBinding, Team, User
from accounts.models.user_names import MAX_LENGTH
from accounts.services import people, roles
from llmflow.core.spelling import fold
from llmflow.importers.steps.work import Work, in_groups
from llmflow.importers.wanted import WantedRole

RoleScope = Organisation | Team | None


def import_people(work: Work) -> None:
    found: dict[str, User | None] = {}
    for group in in_groups(work.track(work.wanted.people, "People")):
        found |= {id_: item.user for id_ in group if (item := work.memory.recall("person", id_))}
        names = {id_: work.wanted.people[id_] for id_ in group if id_ not in found}
        for id_, user in _find_or_create(work, names).items():
            work.memory.keep("person", id_, {}, user)
            found[id_] = user
    for id_, person in found.items():
        if person and not person.disabled:
            work.people[id_] = person
        else:
            work.report.note("Out of service here, so given no role or key", person or "an erased person")
    work.offboarded = set(Offboarding.objects.in_force().values_list("user", "org"))


def _find_or_create(work: Work, names: dict[str, str]) -> dict[str, User]:
    known = {fold(user.name): user for user in User.objects.named_any(names.values())}
    if not work.wanted.joins_people_by_any_name:
        clashing = (id_ for id_, name in names.items() if "@" not in name and fold(name) in known)
        names = names | {id_: _another_name(work, names[id_]) for id_ in clashing}
    for name in names.values():
        if user := known.get(fold(name)):
            people.check_is_meant("user", user, name)
            people.check_names_are_proven("user", [user])
        work.report.change("Existing people who are taken to be the same" if user else "New people", name)
    created = people.create_users(work.actor, [name for name in names.values() if fold(name) not in known])
    known |= {fold(user.name): user for user in created}
    return {id_: known[fold(name)] for id_, name in names.items()}


def _another_name(work: Work, name: str) -> str:
    wanted = set(map(fold, work.wanted.people.values()))
    choices = (f"{name[: MAX_LENGTH - 8]}+{number}" for number in count(2))
    other = next(each for each in choices if not (fold(each) in wanted or User.objects.named(each).exists()))
    work.report.note("People with no address, whose ID is the name of someone here", f"{name} is {other}")
    return other


def import_roles(work: Work) -> None:
    """A role is granted once. So one that an admin has since removed here stays removed."""
    by_hand = RoleBinding.objects.in_force().filter(source=roles.MANUAL)
    held = set(by_hand.values_list("user", "role", "org", "team"))
    due: dict[tuple[str, RoleScope], list[User]] = defaultdict(list)
    for wanted in dict.fromkeys(work.wanted.roles):
        user, scope = work.people.get(wanted.person), _scope_of(work, wanted)
        if work.memory.recall("role", wanted) or not user or (not scope and (wanted.org or wanted.team)):
            continue
        if problem := _problem(work, user, scope):
            work.report.note("Roles that cannot be given", f"{_title(user, wanted.role, scope)}: {problem}")
            continue
        columns = {name: account and account.pk for name, account in roles.columns_of(scope).items()}
        binding = (user.pk, wanted.role, columns["org"], columns["team"])
        # One that was there before is not the source's to take away.
        work.memory.keep("role", wanted, {} if binding in held else {"role": wanted.role, **columns}, user)
        if binding not in held:
            held.add(binding)
            due[wanted.role, scope].append(user)
    for (role, scope), users in work.track(due.items(), "Roles"):
        _grant(work, users, role, scope)
    for item in list(work.memory.gone("role")):
        if item.user and item.state and (gone := by_hand.filter(user=item.user, **item.state).first()):
            roles.remove_role(work.actor, item.user, gone.role, gone.scope)
            work.report.change("Roles that have left the source", _title(item.user, gone.role, gone.scope))
        item.delete()


def _grant(work: Work, users: list[User], role: str, scope: RoleScope) -> None:
    for group in in_groups(users):
        if scope:
            roles.grant_to_all(work.actor, group, role, scope)
        else:
            for user in group:
                roles.grant_role(work.actor, user, role)
    # Under a heading of their own, the few powerful roles are not lost among the members.
    heading = "New roles in teams" if isinstance(scope, Team) else "New roles above teams"
    for user in users:
        work.report.change(heading, _title(user, role, scope))


def _scope_of(work: Work, wanted: WantedRole) -> RoleScope:
    return work.teams.get(wanted.team) if wanted.team else work.orgs.get(wanted.org)


def _problem(work: Work, user: User, scope: RoleScope) -> str:
    org = scope.org if isinstance(scope, Team) else scope
    if org and (user.pk, org.pk) in work.offboarded:
        return f"They were offboarded from {org}."
    return roles.provider_problem(user, scope)


def _title(user: User, role: str, scope: RoleScope) -> str:
    return f"{user}: {role} of {scope or 'the gateway'}"
