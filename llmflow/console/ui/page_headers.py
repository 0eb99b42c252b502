"""The top of a page: its title, breadcrumbs, tabs and buttons."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from accounts.actor import Actor
from accounts.models import Key, Organisation, Project, Team, User
from budgets.models import Budget
from llmflow.console.ui.actions import offers_on
from llmflow.console.ui.links import Entity, PageLink, name_of, url, url_of
from llmflow.console.ui.states import state_of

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
    offered = offers_on(actor, entity)
    return PageHeader(
        title=name_of(entity),
        subtitle=_subtitle(entity),
        state=state_of(entity),
        breadcrumbs=breadcrumbs_to(entity)[:-1],
        tabs=[PageLink(label, url_of(entity, page)) for label, page in _tabs(entity)],
        actions=[link for link in offered if link.style != "danger"],
        danger_action=next((link for link in offered if link.style == "danger"), None),
    )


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
            return f"{entity.get_kind_display()} budget for {entity.model or 'all models'}"
        case _:
            return "Person" if isinstance(entity, User) else "Organisation"


def _tabs(entity: Entity) -> Iterator[tuple[str, str]]:
    yield "Summary", ""
    if isinstance(entity, Organisation | Team):
        yield "People", "people"
    if isinstance(entity, Team):
        yield "Keys", "keys"
    yield "History", "history"
