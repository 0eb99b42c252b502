"""What the actor may do, as the buttons that a page offers."""

from collections.abc import Iterator

from accounts import rights
from accounts.actor import Actor
from accounts.models import Key, Organisation, Project, Team, User
from budgets.models import Budget
from budgets.services import may_set
from llmflow.console import lookups
from llmflow.console.ui.links import Link, Subject, url, url_of
from llmflow.console.ui.states import has_ended, state_of

Offers = Iterator[tuple[Link, bool]]


def offers_on(actor: Actor, subject: Subject) -> list[Link]:
    if has_ended(subject):
        return [Link("Restore", url_of(subject, "restore"))] * may_restore(actor, subject)
    return [link for link, allowed in _offers(actor, subject) if allowed]


def first_call(actor: Actor) -> Link | None:
    """Their next step towards calling a model, for a page that has no calls to show."""
    if lookups.chargeable_keys(actor).exists():
        return Link("Try a model", url("playground"))
    return Link("Get a first key", url("new-key")) if lookups.teams_for_new_keys(actor).exists() else None


def may_restore(actor: Actor, subject: Subject) -> bool:
    """What lies above it must be in service. A revoked secret never works again."""
    match subject:
        case Organisation():
            allowed = rights.may_manage_orgs(actor)
        case Team():
            allowed = not subject.org.disabled and rights.may_manage_teams(actor, subject.org)
        case Project():
            allowed = not subject.team.disabled and rights.may_configure_team(actor, subject.team)
        case User():
            allowed = rights.may_manage_users(actor)
        case Key():
            allowed = subject.is_synthetic and rights.may_administer_keys(actor, subject.team)
        case _:
            allowed = False
    return allowed and has_ended(subject)


def _offers(actor: Actor, subject: Subject) -> Offers:
    match subject:
        case Organisation():
            return _org_offers(actor, subject)
        case Team():
            return _team_offers(actor, subject)
        case Project():
            return _project_offers(actor, subject)
        case User():
            return _person_offers(actor, subject)
        case Key():
            return _key_offers(actor, subject)
        case _:
            return _budget_offers(actor, subject)


def _org_offers(actor: Actor, org: Organisation) -> Offers:
    yield Link("Add people", url_of(org, "add-people")), bool(rights.grantable_roles(actor, org))
    yield Link("New team", url("new-team", org=org), "primary"), rights.may_manage_teams(actor, org)
    yield Link("Disable organisation", url_of(org, "disable"), "danger"), rights.may_manage_orgs(actor)


def _team_offers(actor: Actor, team: Team) -> Offers:
    yield Link("Add people", url_of(team, "add-people")), bool(rights.grantable_roles(actor, team))
    yield Link("New key", url("new-key", team=team), "primary"), rights.may_create_key(actor, team)
    yield Link("Disable team", url_of(team, "disable"), "danger"), rights.may_manage_teams(actor, team.org)


def _project_offers(actor: Actor, project: Project) -> Offers:
    team = project.team
    new_key = url("new-key", team=team, project=project.name)
    yield Link("New key", new_key, "primary"), rights.may_create_key(actor, team)
    disable = url_of(project, "disable")
    yield Link("Disable project", disable, "danger"), rights.may_configure_team(actor, team)


def _person_offers(actor: Actor, user: User) -> Offers:
    yield Link("Rename", url_of(user, "rename")), rights.may_manage_users(actor)
    yield Link("Grant a gateway role", url_of(user, "grant")), bool(rights.grantable_roles(actor, None))
    if not user.disabled:
        yield Link("Sign-in link", url_of(user, "link")), actor.is_proxy_admin
        yield Link("New admin token", url_of(user, "new-token")), rights.may_manage_tokens(actor, user)
    yield Link("Disable person", url_of(user, "disable"), "danger"), rights.may_manage_users(actor)


def _key_offers(actor: Actor, key: Key) -> Offers:
    # The new secret would be refused like the old one.
    if not state_of(key):
        yield Link("Rotate", url_of(key, "rotate")), rights.may_rotate_key(actor, key)
    yield Link("Edit", url_of(key, "edit"), "primary"), rights.may_edit_key(actor, key)
    yield Link("Revoke key", url_of(key, "revoke"), "danger"), rights.may_revoke_key(actor, key)


def _budget_offers(actor: Actor, budget: Budget) -> Offers:
    allowed = may_set(actor, budget)
    yield Link("Edit", url_of(budget, "edit")), allowed
    yield Link("Raise for a while", url_of(budget, "increase"), "primary"), allowed
    yield Link("Remove budget", url_of(budget, "remove"), "danger"), allowed
