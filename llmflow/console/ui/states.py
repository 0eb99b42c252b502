"""Whether an object is in service."""

from django.utils import timezone

from accounts.models import Key, User
from budgets.models import Budget
from llmflow.console.ui.links import Subject


def state_of(subject: Subject) -> str:
    """Empty for what is in service."""
    match subject:
        case Key():
            return _state_of_key(subject)
        case Budget():
            return ""
        case _ if subject.disabled_at:
            return "Disabled"
        case _:
            return "Deactivated" if isinstance(subject, User) and subject.deactivated_at else ""


def has_ended(subject: Subject) -> bool:
    """By an admin's or an owner's decision, and not by the clock or the identity provider."""
    return state_of(subject) in ("Disabled", "Revoked")


def _state_of_key(key: Key) -> str:
    if key.revoked_at:
        return "Revoked"
    if key.expires_at and key.expires_at <= timezone.now():
        return "Expired"
    return "Suspended" if any(node and node.disabled for node in (key.team, key.project, key.owner)) else ""
