"""Where each object's pages are."""

from typing import NamedTuple, TypeAlias
from urllib.parse import urlencode

from django.urls import reverse

from accounts.models import Key, Organisation, Project, Team, User
from budgets.models import Budget

Subject: TypeAlias = Organisation | Team | Project | User | Key | Budget


class Link(NamedTuple):
    label: str
    url: str
    # "plain", "primary" or "danger" for a button, and "current" for the choice that is shown.
    style: str = "plain"


def url(route: str, /, *args: object, **query: object) -> str:
    path = reverse(f"console:{route}", args=args)
    given = {name: value for name, value in query.items() if value}
    return f"{path}?{urlencode(given)}" if given else path


def url_of(subject: Subject, page: str = "") -> str:
    suffix = f"-{page}" if page else ""
    match subject:
        case Organisation() | Team():
            return url(subject.kind + suffix, subject.name)
        case Project():
            return url(f"project{suffix}", subject.team.name, subject.name)
        case User():
            return url(f"person{suffix}", subject.name)
        case Key():
            return url(f"key{suffix}", subject.pk)
        case _:
            return url(f"budget{suffix}", subject.pk)


def name_of(subject: Subject) -> str:
    match subject:
        case Key():
            return subject.name or subject.id
        case Budget():
            return name_of(subject.key) if subject.key else subject.name
        case _:
            return subject.name
