"""What the actor may do, as the buttons that a page offers."""

from collections.abc import Iterator

from accounts import rights
from accounts.actor import Actor
from accounts.models import Key, Organisation, Project, Team, User
from budgets.models import Budget
from llmflow.console.ui.links import Link, Subject, url, url_of
from llmflow.console.ui.states import has_ended, state_of


def offers_on(actor: Actor, subject: Subject) -> list[Link]:
    if has_ended(subject):
        return [Link("Restore", url_of(subject, "restore"))] * rights.may_restore(actor, subject)
    return [link for link, allowed in _actions(actor, subject) if allowed]


def first_call(actor: Actor) -> Link | None:
    """The actor's next step towards calling a model, for a page that has no calls to show."""
    if rights.chargeable_keys(actor).exists():
        return Link("Try a model", url("playground"))
    return Link("Get a first key", url("new-key")) if rights.teams_for_new_keys(actor).exists() else None


def _actions(actor: Actor, subject: Subject) -> Iterator[tuple[Link, bool]]:
    """Every button for an object that is in service, and whether the actor may use it."""

    def button(label: str, page: str, style: str = "plain") -> Link:
        return Link(label, url_of(subject, page), style)

    match subject:
        case Organisation() as org:
            yield button("Add people", "add-people"), bool(rights.grantable_roles(actor, org))
            yield Link("New team", url("new-team", org=org), "primary"), rights.may_manage_teams(actor, org)
            yield button("Disable organisation", "disable", "danger"), rights.may_manage_orgs(actor)
        case Team() as team:
            yield button("Add people", "add-people"), bool(rights.grantable_roles(actor, team))
            yield Link("New key", url("new-key", team=team), "primary"), rights.may_create_key(actor, team)
            yield button("Disable team", "disable", "danger"), rights.may_manage_teams(actor, team.org)
        case Project(team=team):
            new_key = url("new-key", team=team, project=subject.name)
            yield Link("New key", new_key, "primary"), rights.may_create_key(actor, team)
            yield button("Disable project", "disable", "danger"), rights.may_configure_team(actor, team)
        case User() as user:
            yield button("Rename", "rename"), rights.may_manage_users(actor)
            yield button("Grant a gateway role", "grant"), bool(rights.grantable_roles(actor, None))
            if not user.disabled:
                yield button("Sign-in link", "link"), rights.may_manage_users(actor)
                yield button("New admin token", "new-token"), rights.may_manage_tokens(actor, user)
            yield button("Disable person", "disable", "danger"), rights.may_manage_users(actor)
        case Key() as key:
            # Rotating an expired or suspended key would give a secret that is refused like the old one.
            if not state_of(key):
                yield button("Rotate", "rotate"), rights.may_edit_key(actor, key)
            yield button("Edit", "edit", "primary"), rights.may_edit_key(actor, key)
            yield button("Revoke key", "revoke", "danger"), rights.may_revoke_key(actor, key)
        case Budget():
            allowed = rights.may_set_budget(actor, subject.kind, subject.team)
            yield button("Edit", "edit"), allowed
            yield button("Raise for a while", "increase", "primary"), allowed
            yield button("Remove budget", "remove", "danger"), allowed
