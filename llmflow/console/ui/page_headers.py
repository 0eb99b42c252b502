"""The top of a page: its title, breadcrumbs and tabs, and buttons for what the actor may do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from django.utils.text import capfirst

from accounts import rights
from accounts.actor import Actor
from accounts.models import Key, Organisation, Project, Team, User
from accounts.services import bounds
from budgets.admins import may_raise
from budgets.asking.reach import may_ask
from budgets.models import Budget, ScopeKind
from budgets.wording import title_of
from llmflow.console.ui.links import Entity, PageLink, has_ended, name_of, state_of, url, url_of

_SECTIONS = {
    Organisation: ("Organisations", "orgs"),
    Team: ("Teams", "teams"),
    User: ("People", "people"),
    Key: ("Keys", "keys"),
    Budget: ("Budgets", "budgets"),
}


@dataclass(frozen=True)
class PageHeader:
    title: str
    subtitle: str = ""
    # Such as "Disabled". Empty for what is in service.
    state: str = ""
    breadcrumbs: Sequence[PageLink] = ()
    tabs: Sequence[PageLink] = ()
    actions: Sequence[PageLink] = ()
    # Disable, revoke or remove. It is shown apart, at the foot of the Summary tab.
    danger_action: PageLink | None = None


def header_of(actor: Actor, entity: Entity) -> PageHeader:
    offered = _offers_on(actor, entity)
    return PageHeader(
        title=name_of(entity),
        subtitle=_subtitle(entity),
        state=state_of(entity),
        breadcrumbs=breadcrumbs_to(entity)[:-1],
        tabs=[PageLink(label, url_of(entity, page)) for label, page in _tabs(entity)],
        actions=[link for link in offered if link.style != "danger"],
        danger_action=next((link for link in offered if link.style == "danger"), None),
    )


def first_step(actor: Actor) -> PageLink | None:
    """The actor's next step towards calling a model, for a page that has no calls to show."""
    if rights.chargeable_keys(actor).exists():
        return PageLink("Try a model", url("playground"))
    return PageLink("Get a first key", url("new-key")) if rights.teams_for_new_keys(actor).exists() else None


def breadcrumbs_to(entity: Entity) -> list[PageLink]:
    here = PageLink(name_of(entity), url_of(entity))
    if isinstance(entity, Project):
        return [*breadcrumbs_to(entity.team), here]
    label, route = _SECTIONS[type(entity)]
    return [PageLink(label, url(route)), here]


def _subtitle(entity: Entity) -> str:
    match entity:
        case Team():
            return f"Team in {entity.org}"
        case Project():
            return f"Project of {entity.team}"
        case Key():
            return f"{'Access tokens' if entity.is_synthetic else 'API key'} of team {entity.team}"
        case Budget():
            return capfirst(title_of(entity))
        case _:
            return "Person" if isinstance(entity, User) else "Organisation"


def _tabs(entity: Entity) -> Iterator[tuple[str, str]]:
    yield "Summary", ""
    if isinstance(entity, Organisation | Team):
        yield "People", "people"
    if isinstance(entity, Team):
        yield "Keys", "keys"
    yield "History", "history"


def _offers_on(actor: Actor, entity: Entity) -> list[PageLink]:
    if has_ended(entity):
        return [PageLink("Restore", url_of(entity, "restore"))] * rights.may_restore(actor, entity)
    return [link for link, allowed in _actions(actor, entity) if allowed]


def _actions(actor: Actor, entity: Entity) -> Iterator[tuple[PageLink, bool]]:
    """Every button for an object that is in service, and whether the actor may use it."""

    def button(label: str, page: str, style: str = "plain") -> PageLink:
        return PageLink(label, url_of(entity, page), style)

    match entity:
        case Organisation() as org:
            yield button("Add people", "add-people"), bool(rights.grantable_roles(actor, org))
            new_team = url("new-team", org=org)
            yield PageLink("New team", new_team, "primary"), rights.may_manage_teams(actor, org)
            yield button("Disable organisation", "disable", "danger"), rights.may_manage_orgs(actor)
        case Team() as team:
            yield button("Add people", "add-people"), bool(rights.grantable_roles(actor, team))
            new_key = url("new-key", team=team)
            yield PageLink("New key", new_key, "primary"), rights.may_create_key(actor, team)
            yield button("Disable team", "disable", "danger"), rights.may_manage_teams(actor, team.org)
        case Project(team=team):
            new_key = url("new-key", team=team, project=entity.name)
            yield PageLink("New key", new_key, "primary"), rights.may_create_key(actor, team)
            yield button("Disable project", "disable", "danger"), rights.may_configure_team(actor, team)
        case User() as user:
            yield button("Rename", "rename"), rights.may_manage_users(actor)
            yield button("Grant a gateway role", "grant"), bool(rights.grantable_roles(actor, None))
            if not user.disabled:
                yield button("Sign-in link", "link"), rights.may_manage_users(actor)
                yield button("New admin token", "new-token"), rights.may_manage_tokens(actor, user)
            yield button("Offboard", "offboard"), rights.orgs_for_offboarding(actor, user).exists()
            yield button("Disable person", "disable", "danger"), rights.may_manage_users(actor)
        case Key() as key:
            # A key that may have leaked is suspended, rotated and resumed. Otherwise a new secret for one
            # that is out of service would only be refused like the old one.
            if not key.has_expired and (not state_of(key) or key.suspended_at):
                yield button("Rotate", "rotate"), rights.may_rotate_key(actor, key)
            yield (
                button("Suspend", "suspend"),
                (rights.authority_over(actor, key) or 0) > (key.suspended_by or 0),
            )
            yield button("Resume", "resume"), bool(key.suspended_at) and rights.may_resume_key(actor, key)
            yield button("Edit", "edit", "primary"), rights.may_edit_key(actor, key)
            yield button("Revoke key", "revoke", "danger"), rights.may_revoke_key(actor, key)
        case Budget() as budget:
            may_set, raises = rights.may_set_budget(actor, budget.kind, budget.team), may_raise(actor, budget)
            is_open = (
                budget.kind != ScopeKind.MEMBERS and budget.is_in_service and budget.as_of < budget.resets_at
            )
            yield button("Edit", "edit"), may_set
            yield button("Raise for a while", "increase", "primary"), is_open and raises
            yield button("Ask for more", "ask", "primary"), is_open and not raises and may_ask(actor, budget)
            is_removable = not (budget.default_id or bounds.above(actor, budget, "limit"))
            yield button("Remove budget", "remove", "danger"), may_set and is_removable
