"""What an admin restricts, an admin below them may tighten and never lift.

An organisation, a team or a key keeps in `bounds` what each authority above a team's last gave each setting.
The setting's own column has the value in force, which is all that the inference path reads.
"""

from typing import Any, NamedTuple

from django.core.exceptions import ValidationError

from accounts import rights
from accounts.actor import Actor
from accounts.models import Key, Organisation, Team
from accounts.models.keys import Authority

Holder = Organisation | Team | Key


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
    return int(rights.admin_authority(actor, holder.team if isinstance(holder, Key) else holder) or 0)
