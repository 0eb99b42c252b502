"""Organisations, teams and projects."""

from typing import TypeVar

from django.db.models import QuerySet
from django.utils import timezone

from accounts import audit, rights
from accounts.actor import Actor
from accounts.changes import Change, announce
from accounts.models import Organisation, Project, Team
from accounts.services import cascade
from accounts.services.base import check_active, conflict, locked_transaction
from llmflow.core.config import Config

N = TypeVar("N", Organisation, Team, Project)


def create_org(actor: Actor, name: str) -> Organisation:
    """Unless the configuration gives the organisation a share, it can only borrow."""
    rights.require(rights.may_manage_orgs(actor), "create organisations")
    with locked_transaction():
        org = _create(Organisation(name=name), Organisation.objects.all())
        audit.record(actor, "org.created", org, within=org, after={"name": name})
        announce(Change("org", name))
    return org


def create_team(actor: Actor, org: Organisation, name: str) -> Team:
    rights.require(rights.may_manage_teams(actor, org), f"create teams in {org}")
    with locked_transaction(org):
        check_active(org)
        # Even a disabled team keeps its name, or its history would pass to another organisation.
        if Team.objects.filter(name=name).exclude(org=org).exists():
            raise conflict("name", "This name is in use. Team names are global.")
        team = _create(Team(name=name, org=org), org.teams.all())
        audit.record(actor, "team.created", team, within=team, after={"name": name, "org": org})
        announce(Change("team", name))
    return team


def create_project(actor: Actor, team: Team, name: str) -> Project:
    with locked_transaction(team):
        rights.require(rights.may_configure_team(actor, team), f"create projects in {team}")
        check_active(team)
        project = _create(Project(name=name, team=team), team.projects.all())
        audit.record(actor, "project.created", project, within=team, after={"name": name})
        announce(Change("team", team.name))
    return project


def disable_org(actor: Actor, org: Organisation) -> None:
    rights.require(rights.may_manage_orgs(actor), "disable organisations")
    with locked_transaction(org):
        if _disable(actor, org, "org.disabled", within=org):
            for team in org.teams.filter(disabled_at=None):
                disable_team(actor, team)
            cascade.remove_roles(actor, org.bindings.all())
            announce(Change("org", org.name))


def disable_team(actor: Actor, team: Team) -> None:
    with locked_transaction(team):
        rights.require(rights.may_manage_teams(actor, team.org), f"disable {team}")
        if _disable(actor, team, "team.disabled", within=team):
            for project in team.projects.filter(disabled_at=None):
                _disable(actor, project, "project.disabled", within=team)
            cascade.revoke_keys(actor, team.keys.all())
            cascade.remove_roles(actor, team.bindings.all())
            announce(Change("team", team.name))


def disable_project(actor: Actor, project: Project) -> None:
    with locked_transaction(project):
        rights.require(rights.may_configure_team(actor, project.team), f"disable {project}")
        if _disable(actor, project, "project.disabled", within=project.team):
            cascade.revoke_keys(actor, project.keys.all())
            announce(Change("team", project.team.name))


def _create(draft: N, siblings: QuerySet[N]) -> N:
    """A disabled account of that name is restored instead, with its history and restrictions, but empty."""
    draft.clean_fields()
    account = siblings.filter(name=draft.name).first() or draft
    if account.pk and not account.disabled:
        raise conflict("name", "This name is in use.")
    account.disabled_at = None
    account.save()
    return account


def _disable(actor: Actor, account: N, action: str, *, within: Organisation | Team) -> bool:
    """Returns False if the account was disabled already."""
    if account.disabled:
        return False
    account.disabled_at = timezone.now()
    account.save(update_fields=["disabled_at"])
    audit.record(actor, action, account, within=within)
    return True


@locked_transaction()
def create_declared(actor: Actor, config: Config) -> None:
    """Creates the organisations and teams in the configuration. One that an admin disabled stays so."""
    rights.require(rights.may_manage_orgs(actor), "declare organisations")
    teams = Team.objects.select_related("org").in_bulk(field_name="name")
    for declared in config.orgs.values():
        org, created = Organisation.objects.get_or_create(name=declared.name)
        if created:
            audit.record(actor, "org.created", org, within=org, after={"name": org.name})
        for name in declared.teams:
            if name not in teams:
                team = Team.objects.create(name=name, org=org)
                audit.record(actor, "team.created", team, within=team, after={"name": name, "org": org})
            elif teams[name].org != org:
                _move_team(actor, teams[name], org)


def _move_team(actor: Actor, team: Team, org: Organisation) -> None:
    before = {"org": team.org}
    team.org = org
    team.save(update_fields=["org"])
    audit.record(actor, "team.moved", team, within=team, before=before, after={"org": org})
    announce(Change("team", team.name))
