"""The addresses of the console's pages, and the name and state with which it shows each entity."""

from typing import NamedTuple, TypeAlias
from urllib.parse import urlencode

from django.urls import reverse
from django.utils import timezone

from accounts.models import Key, Organisation, Project, Team, User
from budgets.models import Budget

# Whatever has a page of its own in the console.
Entity: TypeAlias = Organisation | Team | Project | User | Key | Budget


class PageLink(NamedTuple):
    """A link to a page, shown as a button, a tab or a breadcrumb."""

    label: str
    url: str
    # "plain", "primary" or "danger" for a button, and "current" for the choice that is shown.
    style: str = "plain"


def url(route: str, /, *args: object, **query: object) -> str:
    path = reverse(f"console:{route}", args=args)
    given = {name: value for name, value in query.items() if value}
    return f"{path}?{urlencode(given)}" if given else path


def url_of(entity: Entity, page: str = "") -> str:
    suffix = f"-{page}" if page else ""
    match entity:
        case Organisation() | Team():
            return url(entity.kind + suffix, entity.name)
        case Project():
            return url(f"project{suffix}", entity.team.name, entity.name)
        case User():
            return url(f"person{suffix}", entity.name)
        case Key():
            return url(f"key{suffix}", entity.pk)
        case _:
            return url(f"budget{suffix}", entity.pk)


def name_of(entity: Entity) -> str:
    match entity:
        case Key():
            return entity.name or entity.id
        case Budget():
            holder = entity.key or entity.user
            return name_of(holder) if holder else entity.name
        case _:
            return entity.name


def state_of(entity: Entity) -> str:
    """A label such as "Disabled", or empty for an object that is in service."""
    match entity:
        case Key():
            return _state_of_key(entity)
        case Budget():
            return ""
        case _ if entity.disabled_at:
            return "Disabled"
        case _:
            return "Deactivated" if isinstance(entity, User) and entity.deactivated_at else ""


def has_ended(entity: Entity) -> bool:
    """Whether someone disabled or revoked it. Expiry and deactivation by SCIM do not count."""
    return state_of(entity) in ("Disabled", "Revoked")


def _state_of_key(key: Key) -> str:
    if key.revoked_at:
        return "Revoked"
    if key.expires_at and key.expires_at <= timezone.now():
        return "Expired"
    return "Suspended" if why_suspended(key) else ""


def why_suspended(key: Key) -> str:
    """Empty for a key that is not suspended."""
    accounts = {"team": key.team, "project": key.project, "owner": key.owner}
    out_of_service = [
        f"Its {kind} is out of service." for kind, node in accounts.items() if node and node.disabled
    ]
    return " ".join([*out_of_service, key.why_suspended]).strip()
