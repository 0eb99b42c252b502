"""What an admin restricts, an admin below them may tighten and never lift.

Whatever can be restricted keeps in `bounds` the value that a gateway admin, and an organisation's admin, last
gave each setting. The setting's own column has the value in force, which is all that inference reads.
"""

from typing import Any, NamedTuple, Protocol

from django.core.exceptions import ValidationError

from accounts import rights
from accounts.actor import Actor
from accounts.models import Organisation, Team
from accounts.models.keys import Authority


class InTeam(Protocol):
    """A project, a key or a budget. A budget that is in no team is for gateway admins alone."""

    bounds: Any

    @property
    def team(self) -> Team | None: ...


Holder = Organisation | Team | InTeam


class Bound(NamedTuple):
    set_by: Authority
    value: Any

    def describe(self, allowed: str = "") -> str:
        listed = ", ".join(self.value) if isinstance(self.value, list) else ""
        allowed = allowed or (f"only {listed}" if listed else f"at most {self.value:,}")
        return f"{self.set_by.label.capitalize()} allows {allowed}."

    def refusal(self, field: str, allowed: str = "") -> ValidationError:
        message = f"{self.describe(allowed)} You may tighten that, but not lift it."
        return ValidationError({field: ValidationError(message, code="permission_denied")})


def above(actor: Actor, holder: Holder, setting: str) -> Bound | None:
    """The nearest bound that the actor cannot lift. It lies within any from further up."""
    own = authority(actor, holder)
    higher = [
        Bound(Authority(int(level)), value)
        for level, value in holder.bounds.get(setting, {}).items()
        if int(level) > own
    ]
    return min(higher, default=None)


def note(actor: Actor, holder: Holder, setting: str, value: Any) -> bool:
    """Binds those below the actor to the value, or frees them if it is empty. Returns whether that is new."""
    own, before = authority(actor, holder), holder.bounds.pop(setting, {})
    after = {level: kept for level, kept in before.items() if int(level) > own}
    if value and own > Authority.TEAM:
        after[str(own)] = value
    if after:
        holder.bounds[setting] = after
    return after != before


def authority(actor: Actor, holder: Holder) -> int:
    over = holder if isinstance(holder, Organisation | Team) else holder.team
    return int(rights.admin_authority(actor, over) or 0)
