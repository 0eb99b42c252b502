"""How an audit entry is put into words: who, what, where, and what changed."""

import re
from typing import Any

from accounts.audit import ALL_ORGS, VOUCHER
from accounts.models import AuditEntry
from accounts.roles import Role

_STORED_TIME = re.compile(r"\A(\d{4}-\d\d-\d\d)T(\d\d:\d\d:\d\d)[.\d]*\+00:00\Z")
_KINDS = {"org": "organisation", "user": "person", "token": "admin token", "group": "SCIM group"}
# Any other action reads well as it is.
_ACTIONS = {
    "user.role_granted": "Role granted",
    "user.role_changed": "Role changed",
    "user.role_removed": "Role removed",
    "user.link_created": "Sign-in link created",
    "operator.link_created": "Sign-in link created",
    "user.link_confirmed": "Link request confirmed",
    "user.link_rejected": "Link request rejected",
    "user.linked": "Person linked to an identity",
    "user.unlinked": "Person unlinked from an identity",
    "user.sign_in_refused": "Sign-in refused",
    "user.provisioned": "Person added by SCIM",
    "user.deprovisioned": "Person deleted by SCIM",
    "user.data_downloaded": "Person's data downloaded",
    VOUCHER: "Entries rewritten by an erasure",
}
_SURFACES = {
    "api": "through the API",
    "console": "in the console",
    "scim": "through SCIM",
    "command": "by a command",
    "system": "automatically",
}


def who(entry: AuditEntry) -> str:
    return entry.actor if entry.actor_id else f"The {entry.actor}"


def by_what(entry: AuditEntry) -> str:
    """A person may choose any name, even "The operator", but not what stands below it."""
    surface = _SURFACES.get(entry.surface, entry.surface)
    return f"A person, {surface}" if entry.actor_id else f"No account, {surface}"


def in_words(action: str) -> str:
    kind, _, event = action.partition(".")
    words = f"{_KINDS.get(kind, kind)} {event}".replace("_", " ")
    return _ACTIONS.get(action) or words[0].upper() + words[1:]


def where(entry: AuditEntry) -> str:
    """What follows the target, which need not be told that it is in itself."""
    kind = entry.action.partition(".")[0]
    if kind == "org" or entry.org == ALL_ORGS:
        return ""
    if entry.team and kind != "team":
        return f" in team {entry.team} of {entry.org}"
    if entry.org:
        return f" in {entry.org}"
    return " on the whole gateway" if entry.action.startswith("user.role_") else ""


def differences(entry: AuditEntry) -> list[tuple[str, str, str]]:
    """Each field that changed, with its old and its new value."""
    before, after = entry.before or {}, entry.after or {}
    if entry.action == VOUCHER:
        return [("entries", "", ", ".join(sorted(after["digests"], key=int)))]
    rows = [(name, _text(name, before.get(name)), _text(name, after.get(name))) for name in before | after]
    return [(name.replace("_", " "), old, new) for name, old, new in rows if old != new]


def _text(field: str, value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if field == "role" and value in Role.values:
        return str(Role(value).label)
    return "" if value is None else _STORED_TIME.sub(r"\1 \2 UTC", str(value))
