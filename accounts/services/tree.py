"""Organisations, teams and projects."""

from collections.abc import Mapping
from typing import Any, TypeVar

from django.db.models import QuerySet

from accounts import audit, rights
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.models import Names, Organisation, Project, Team
from accounts.models.audit import MOVED
from accounts.services import bounds, cascade
from accounts.services.base import check_active, conflict, locked_as, locked_transaction
from llmflow.core.config import Config, current

N = TypeVar("N", Organisation, Team, Project)


def create_org(actor: Actor, name: str) -> Organisation:
    """Unless the configuration gives the organisation a share, it can only borrow."""
    with locked_as(actor) as actor:
        rights.require(rights.may_manage_orgs(actor), "create organisations")
        _refuse_former_name("org", name)
        org = _create(actor, Organisation(name=name), Organisation.objects.all())
        audit.record(actor, f"org.{_how_it_came(org)}", org, within=org, after={"name": name})
        announce(Change("org", name))
    return org


def create_team(actor: Actor, org: Organisation, name: str) -> Team:
    with locked_as(actor, org) as actor:
        rights.require(rights.may_manage_teams(actor, org), f"create teams in {org}")
        check_active(org)
        # Even a disabled team keeps its name, or its history would pass to another organisation.
        if Team.objects.filter(name=name).exclude(org=org).exists():
            raise conflict("name", "This name is in use. Team names are global.")
        _refuse_former_name("team", name)
        team = _create(actor, Team(name=name, org=org), org.teams.all())
        audit.record(actor, f"team.{_how_it_came(team)}", team, within=team, after={"name": name, "org": org})
        announce(Change("team", name))
    return team


def create_project(actor: Actor, team: Team, name: str) -> Project:
    with locked_as(actor, team) as actor:
        rights.require(rights.may_configure_team(actor, team), f"create projects in {team}")
        check_active(team)
        project = _create(actor, Project(name=name, team=team), team.projects.all())
        audit.record(actor, f"project.{_how_it_came(project)}", project, within=team, after={"name": name})
        announce(Change("team", team.name))
    return project


def disable_org(actor: Actor, org: Organisation) -> None:
    with locked_as(actor, org) as actor:
        rights.require(rights.may_manage_orgs(actor), "disable organisations")
        if not org.disabled:
            cascade.disable(actor, [org])
            cascade.disable(actor, list(org.teams.filter(disabled_at=None)))
            announce(Change("org", org.name))
            cascade.empty(actor, org)


def disable_team(actor: Actor, team: Team) -> None:
    with locked_as(actor, team) as actor:
        rights.require(rights.may_manage_teams(actor, team.org), f"disable {team}")
        _bar_restoring_from_below(actor, team)
        if not team.disabled:
            cascade.disable(actor, [team])
            announce(Change("team", team.name))
            cascade.empty(actor, team)


def disable_project(actor: Actor, project: Project) -> None:
    with locked_as(actor, project) as actor:
        rights.require(rights.may_configure_team(actor, project.team), f"disable {project}")
        _bar_restoring_from_below(actor, project)
        if not project.disabled:
            cascade.disable(actor, [project])
            announce(Change("team", project.team.name))
            cascade.empty(actor, project)


def _create(actor: Actor, draft: N, siblings: QuerySet[N]) -> N:
    """A disabled account of that name is restored instead, with its history and restrictions, but empty."""
    draft.clean_fields()
    account = siblings.filter(name=draft.name).first() or draft
    if account.pk and not account.disabled:
        raise conflict("name", "This name is in use.")
    if account.pk:
        rights.require(
            rights.may_restore(actor, account), f"restore {account}, which an admin above you disabled"
        )
        account.bounds.pop("disabled", None)
        cascade.restore(account)
    account.save()
    return account


def _bar_restoring_from_below(actor: Actor, account: Team | Project) -> None:
    """Also if it is disabled already, or someone below could get in first to keep the right."""
    if bounds.note(actor, account, "disabled", True):
        account.save(update_fields=["bounds"])


def _how_it_came(account: Organisation | Team | Project) -> str:
    return "restored" if account.last_disabled_at else "created"


def _refuse_former_name(kind: str, name: str) -> None:
    """Whoever took it would be shown the history under it, or be renamed by the file at the next start."""
    blocks = (current().orgs if kind == "org" else current().teams).values()
    if Names.load().current(kind, name) != name or any(block.renamed_from == name for block in blocks):
        raise conflict("name", "This name was in use before a rename, and stays taken.")


@locked_transaction()
def create_declared(
    actor: Actor, config: Config, values: Mapping[str, Any] | None = None
) -> set[tuple[str, str]]:
    """Creates the file's organisations and teams that do not exist, and returns the kind and name of each.

    One that an admin disabled stays so. `values` has more for their audit entries, by kind and name.
    """
    rights.require(rights.may_manage_orgs(actor), "declare organisations")
    teams, created = set(Team.objects.values_list("name", flat=True)), set()

    def record(account: Organisation | Team, **after: object) -> None:
        more = values[account.kind][account.name] if values else {}
        audit.record(actor, f"{account.kind}.created", account, within=account, after=after | more)
        created.add((str(account.kind), account.name))

    for declared in config.orgs.values():
        org, is_new = Organisation.objects.get_or_create(name=declared.name)
        if is_new:
            record(org, name=org.name)
        for name in declared.teams:
            if name not in teams:
                record(Team.objects.create(name=name, org=org), name=name, org=org)
    return created


def move_team(actor: Actor, team: Team, org: str) -> None:
    """Its keys, roles and budgets go with it. Its past usage stays with the organisation that paid."""
    with locked_as(actor, team) as actor:
        rights.require(rights.may_manage_orgs(actor), "move teams")
        before = {"org": team.org}
        team.org = Organisation.objects.get(name=org)
        team.save(update_fields=["org"])
        audit.record(actor, MOVED, team, within=team, before=before, after={"org": org})
        announce(Change("team", team.name))
