"""What ends when a person loses a role or is disabled, and which secrets they take with them."""

from typing import Any

from django.db.models import Count

from accounts import held_roles, rights
from accounts.actor import Actor
from accounts.models import Key, RoleBinding, User
from accounts.models.keys import KeyQuerySet
from accounts.roles import Role, ScopedRole
from llmflow.console.ui.dialogs import counted

MAX_LISTED = 50


def known_keys(actor: Actor, keys: KeyQuerySet) -> dict[str, Any]:
    """The context of console/parts/known-keys.html."""
    visible = keys.visible_to(actor).select_related("team__org", "owner").order_by("created_at")
    listed = list(visible[: MAX_LISTED + 1])
    rows = [(key, rights.may_rotate_key(actor, key)) for key in listed[:MAX_LISTED]]
    return {"known_keys": rows, "more_known_keys": len(listed) > MAX_LISTED}


def tokens_made_by(user: User) -> str:
    """Names the live admin tokens that the person made for others. Empty if there are none."""
    made = user.tokens_made.live().exclude(user=user).select_related("user").order_by("created_at")
    if not (total := made.count()):
        return ""
    names = [f"{token.name or token} of {token.user}" for token in made[:MAX_LISTED]]
    return f"{counted(total, 'admin token')} that they made for others: {some_of(names, total)}"


def some_of(names: list[str], total: int) -> str:
    return ", ".join(names[:MAX_LISTED]) + (" and more" if total > MAX_LISTED else "")


def effects_of_losing(actor: Actor, binding: RoleBinding) -> tuple[list[str], KeyQuerySet]:
    """What stops with the role, and the keys whose secret the person would know without being their admin."""
    user, effects = binding.user, []
    held = held_roles.roles_held([user.pk])[user.pk]
    scope = (node.name if node else "" for node in (binding.org, binding.team))
    held.remove(held_roles.HeldRole(ScopedRole(binding.role, *scope)))
    own = user.keys.visible_to(actor).live().exclude(secret_hash=None).filter(role_problem="")
    kinds = (
        own.values_list("team__org__name", "team__name", "required_access").annotate(Count("pk")).order_by()
    )
    if keys := sum(count for *kind, count in kinds if held_roles.check_owner_roles(held, *kind).role_problem):
        effects.append(f"It suspends {counted(keys, 'key')} of theirs, until they regain a role.")
    stays_admin = any(role.scoped.role == Role.PROXY_ADMIN and not role.has_lapsed for role in held)
    if binding.role == Role.PROXY_ADMIN and not stays_admin and (made := tokens_made_by(user)):
        effects.append(f"It suspends {made}.")
    known = Key.objects.visible_to(actor).known_to(user)
    teams = known.values_list("team__org__name", "team__name").distinct()
    left = [team for org, team in teams if not held_roles.administers(held, org, team)]
    return effects, known.filter(team__name__in=left)
