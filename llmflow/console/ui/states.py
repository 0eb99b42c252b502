"""Whether an object is in service."""

from django.utils import timezone

from accounts.models import Key, User
from budgets.models import Budget
from llmflow.console.ui.links import Entity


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
    return "Suspended" if any(node and node.disabled for node in (key.team, key.project, key.owner)) else ""
