"""Organisations, teams and projects."""

from django.db import transaction

from accounts import audit
from accounts.actor import Actor, require
from accounts.changes import Change, announce
from accounts.models import Organisation, Team
from llmflow.config import Config


@transaction.atomic
def adopt_declared(actor: Actor, config: Config) -> None:
    """Creates the organisations and teams that the file declares. One that an admin disabled stays so."""
    require(actor.is_proxy_admin, "declare organisations")
    teams = Team.objects.select_related("org").in_bulk(field_name="name")
    for declared in config.orgs.values():
        org, created = Organisation.objects.get_or_create(name=declared.name)
        if created:
            audit.record(actor, "org.created", org, within=org, after={"name": org.name})
        for name in declared.teams:
            if name not in teams:
                _declare_team(actor, name, org)
            elif teams[name].org != org:
                _move_team(actor, teams[name], org)


def _declare_team(actor: Actor, name: str, org: Organisation) -> None:
    team, created = Team.objects.get_or_create(name=name, defaults={"org": org})
    if created:
        audit.record(actor, "team.created", team, within=team, after={"name": name, "org": org})


def _move_team(actor: Actor, team: Team, org: Organisation) -> None:
    before = {"org": team.org}
    team.org = org
    team.save(update_fields=["org"])
    audit.record(actor, "team.moved", team, within=team, before=before, after={"org": org})
    announce(Change("team", team.name))
