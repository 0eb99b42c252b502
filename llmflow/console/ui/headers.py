"""The top of an object's pages: where it is, its tabs, and what the actor may do to it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from accounts.actor import Actor
from accounts.models import Key, Organisation, Project, Team, User
from budgets.models import Budget
from llmflow.console.ui.actions import offers_on
from llmflow.console.ui.links import Link, Subject, name_of, url, url_of
from llmflow.console.ui.states import state_of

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
    offered = offers_on(actor, subject)
    return Header(
        title=name_of(subject),
        subtitle=_subtitle(subject),
        state=state_of(subject),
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
