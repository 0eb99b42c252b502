"""Works out, from the audit log, who made each token and key, and which roles and groups keys need.

It suspends nothing, since that takes the configuration. The gateway does so when it starts.
"""

from collections import defaultdict
from datetime import timedelta
from typing import Any

from django.db import migrations
from django.utils import timezone

READ, MAKE_KEYS = 1, 2
LIFETIME, NOTICE = timedelta(days=90), timedelta(days=14)
BATCH = 500


class History:
    def __init__(self, entries: Any) -> None:
        self.token_makers: dict[str, int] = {}
        self.key_creations: dict[str, tuple[int, int | None]] = {}
        # For each key, who was shown its secret and who was shown the one before.
        self.given_to: dict[str, tuple[int | None, int | None]] = {}
        # These two are by a person's name, and follow their renames.
        self.lost_roles: dict[str, list[Any]] = defaultdict(list)
        self.sign_ins: dict[str, Any] = {}
        for entry in entries.order_by("number").iterator():
            (self._read_person if entry.action.startswith("user.") else self._read_secret)(entry)

    def _read_secret(self, entry: Any) -> None:
        target = entry.target
        match entry.action:
            case "token.created":
                self.token_makers[target] = entry.actor_id
            case "key.created":
                self.key_creations[target] = entry.number, entry.actor_id
                self.given_to[target] = entry.actor_id, None
            case "key.rotated":
                self.given_to[target] = entry.actor_id, self.given_to.get(target, (None,))[0]

    def _read_person(self, entry: Any) -> None:
        target, after = entry.target, entry.after or {}
        match entry.action:
            case "user.role_removed":
                self.lost_roles[target].append(entry)
            case "user.signed_in" if after.get("method") == "sso":
                self.sign_ins[target] = entry
            case "user.sign_in_refused" if after["linked"] and "you have no role" in after["reason"]:
                self.sign_ins.pop(target, None)
            case "user.disabled" | "user.unlinked":
                self.sign_ins.pop(target, None)
            case "user.renamed":
                for by_name in (self.lost_roles, self.sign_ins):
                    if entry.before["name"] in by_name:
                        by_name[target] = by_name.pop(entry.before["name"])

    def required_access(self, key: Any) -> int:
        """A key needs a role if its owner made it, or has lost a role over its team since it was made."""
        number, maker = self.key_creations.get(key.pk, (0, None))
        if maker == key.owner_id:
            return MAKE_KEYS
        lost = [
            READ if entry.before["role"].endswith("viewer") else MAKE_KEYS
            for entry in self.lost_roles[key.owner.name]
            if entry.number > number
            and (entry.team == key.team.name if entry.team else entry.org in ("", key.team.org.name))
        ]
        return max(lost, default=0)


def fill_in(apps: Any, schema_editor: Any) -> None:
    def rows(model: str) -> Any:
        return apps.get_model("accounts", model).objects.using(schema_editor.connection.alias)

    history = History(rows("AuditEntry"))
    for token_id, maker in history.token_makers.items():
        rows("AdminToken").filter(pk=token_id).update(created_by=maker)
    alike = defaultdict(list)
    for key in rows("Key").exclude(secret_hash=None).select_related("owner", "team__org").iterator():
        access = history.required_access(key) if key.owner else 0
        alike[access, *history.given_to.get(key.pk, (None, None))].append(key.pk)
    for (access, given_to, previously), ids in alike.items():
        for start in range(0, len(ids), BATCH):
            rows("Key").filter(pk__in=ids[start : start + BATCH]).update(
                required_access=access, secret_given_to=given_to, previous_secret_given_to=previously
            )

    def remember(user_id: int, source: str, seen_at: Any, **groups: Any) -> None:
        """Someone who has been away for too long already still gets their notice."""
        lapses_at = max(seen_at + LIFETIME, timezone.now() + NOTICE)
        defaults = {"lapses_at": lapses_at, **groups}
        rows("ProviderGroups").update_or_create(user_id=user_id, source=source, defaults=defaults)

    for entry in history.sign_ins.values():
        if claims := entry.after.get("claims"):
            remember(entry.actor_id, "sso", entry.at, claims=claims)
    synthetic = rows("Key").filter(secret_hash=None, revoked_at=None, owner__disabled_at=None)
    for key in synthetic.filter(last_used_at__gt=timezone.now() - LIFETIME).order_by("last_used_at"):
        remember(key.owner_id, "jwt", key.last_used_at, team_id=key.team_id)


class Migration(migrations.Migration):
    dependencies = [("accounts", "0003_access_that_ends")]
    operations = [migrations.RunPython(fill_in, migrations.RunPython.noop)]
