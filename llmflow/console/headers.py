"""The top of an object's pages: where it is, its tabs, and what the actor may do to it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from django.utils import timezone

from accounts import rights
from accounts.actor import Actor
from accounts.models import Key, Organisation, Project, Team, User
from budgets.models import Budget
from budgets.services import may_set
from llmflow.console.links import Link, Subject, name_of, url, url_of

_SECTIONS = {
    Organisation: ("Organisations", "orgs"),
    Team: ("Teams", "teams"),
    User: ("People", "people"),
    Key: ("Keys", "keys"),
    Budget: ("Budgets", "budgets"),
}


@dataclass(frozen=True)
class Header:
    title: str
    subtitle: str = ""
    # Such as "Disabled". Empty for what is in service.
    state: str = ""
    trail: Sequence[Link] = ()
    tabs: Sequence[Link] = ()
    actions: Sequence[Link] = ()
    # The destructive action, which sits apart at the foot of the summary.
    ending: Link | None = None


def header_of(actor: Actor, subject: Subject) -> Header:
    state = state_of(subject)
    offered = [] if state in ("Disabled", "Revoked") else list(_actions(actor, subject))
    return Header(
        title=name_of(subject),
        subtitle=_subtitle(subject),
        state=state,
        trail=trail_to(subject)[:-1],
        tabs=[Link(label, url_of(subject, page)) for label, page in _tabs(subject)],
        actions=[link for link in offered if link.style != "danger"],
        ending=next((link for link in offered if link.style == "danger"), None),
    )


def trail_to(subject: Subject) -> list[Link]:
    here = Link(name_of(subject), url_of(subject))
    if isinstance(subject, Project):
        return [*trail_to(subject.team), here]
    label, route = _SECTIONS[type(subject)]
    return [Link(label, url(route)), here]


def state_of(subject: Subject) -> str:
    match subject:
        case Key() if subject.revoked_at:
            return "Revoked"
        case Key():
            return "Expired" if subject.expires_at and subject.expires_at <= timezone.now() else ""
        case Budget():
            return ""
        case User() if subject.deactivated_at and not subject.disabled_at:
            return "Deactivated"
        case _:
            return "Disabled" if subject.disabled else ""


def _subtitle(subject: Subject) -> str:
    match subject:
        case Team():
            return f"Team in {subject.org}"
        case Project():
            return f"Project of {subject.team}"
        case Key():
            return f"{'Access tokens' if subject.is_synthetic else 'API key'} of team {subject.team}"
        case Budget():
            return f"{subject.get_kind_display()} budget for {subject.model or 'all models'}"
        case _:
            return "Person" if isinstance(subject, User) else "Organisation"


def _tabs(subject: Subject) -> Iterator[tuple[str, str]]:
    yield "Summary", ""
    if isinstance(subject, Organisation | Team):
        yield "People", "people"
    if isinstance(subject, Team):
        yield "Keys", "keys"
    yield "History", "history"


def _actions(actor: Actor, subject: Subject) -> Iterator[Link]:
    match subject:
        case Organisation():
            offers = _org_offers(actor, subject)
        case Team():
            offers = _team_offers(actor, subject)
        case Project():
            offers = _project_offers(actor, subject)
        case User():
            offers = _person_offers(actor, subject)
        case Key():
            offers = _key_offers(actor, subject)
        case _:
            offers = _budget_offers(actor, subject)
    return (link for link, allowed in offers if allowed)


Offers = Iterator[tuple[Link, bool]]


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
    yield Link("Sign-in link", url_of(user, "link")), actor.is_proxy_admin
    yield Link("New admin token", url_of(user, "new-token")), rights.may_manage_tokens(actor, user)
    yield Link("Disable person", url_of(user, "disable"), "danger"), rights.may_manage_users(actor)


def _key_offers(actor: Actor, key: Key) -> Offers:
    yield Link("Rotate", url_of(key, "rotate")), rights.may_rotate_key(actor, key)
    yield Link("Edit", url_of(key, "edit"), "primary"), rights.may_edit_key(actor, key)
    yield Link("Revoke key", url_of(key, "revoke"), "danger"), rights.may_revoke_key(actor, key)


def _budget_offers(actor: Actor, budget: Budget) -> Offers:
    allowed = may_set(actor, budget)
    yield Link("Edit", url_of(budget, "edit")), allowed
    yield Link("Raise for a while", url_of(budget, "increase"), "primary"), allowed
    yield Link("Remove budget", url_of(budget, "remove"), "danger"), allowed
