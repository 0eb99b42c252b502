"""Access that was withdrawn after a backup was taken, which restoring it must not give back."""

from collections.abc import Callable
from typing import Any

from accounts.actor import Actor
from accounts.identity.models import LoginLink, Session
from accounts.models import AdminToken, Key, Organisation, Project, RoleBinding, Team, User
from accounts.services import cascade, keys, people, tokens, tree
from accounts.services.base import locked_transaction
from llmflow.core.db.migrations import existing_columns

# A table, the column that is set when access ends, and the service that ends it.
ENDINGS: list[tuple[Any, str, Callable[[Actor, Any], object]]] = [
    (Key, "revoked_at", keys.revoke_key),
    (AdminToken, "revoked_at", tokens.revoke_token),
    (Organisation, "disabled_at", tree.disable_org),
    (Team, "disabled_at", tree.disable_team),
    (Project, "disabled_at", tree.disable_project),
    (User, "disabled_at", people.disable_user),
    (User, "deactivated_at", people.deactivate_user),
]
# A column that marks a rotated or a suspended key, and the columns that such a key takes along.
KEY_STATES = {
    "rotated_at": ["secret_hash", "previous_secret_hash", "next_secret_hash", "previous_expires_at"],
    "suspended_at": ["suspended_by", "suspension_note"],
}
ROLE = ("user", "role", "org", "team", "source")


class Withdrawals:
    def __init__(self) -> None:
        """Reads the database that is about to be replaced. It may not be migrated, so columns are named."""
        self._ended = [
            (table, column, end, set(table.objects.exclude(**{column: None}).values_list("pk", flat=True)))
            for table, column, end in ENDINGS
        ]
        self._key_states = [
            state
            for mark, columns in KEY_STATES.items()
            if mark in existing_columns(Key._meta.db_table)
            for state in Key.objects.exclude(**{mark: None}).values("id", mark, *columns)
        ]
        self._roles = set(RoleBinding.objects.values_list(*ROLE))
        self._sign_ins = {
            table: set(table.objects.values_list("pk", flat=True)) for table in (Session, LoginLink)
        }

    def repeat(self, actor: Actor) -> None:
        """Makes the same withdrawals in the restored database."""
        for table, column, end, ended in self._ended:
            for pk in ended.intersection(table.objects.filter(**{column: None}).values_list("pk", flat=True)):
                end(actor, table.objects.get(pk=pk))
        for state in self._key_states:
            Key.objects.filter(pk=state["id"]).update(**{name: state[name] for name in state.keys() - {"id"}})
        for pk, *role in list(RoleBinding.objects.values_list("pk", *ROLE)):
            if tuple(role) not in self._roles:
                with locked_transaction():
                    cascade.remove_roles(actor, RoleBinding.objects.filter(pk=pk))
        for table, remaining in self._sign_ins.items():
            for pk in set(table.objects.values_list("pk", flat=True)) - remaining:
                table.objects.filter(pk=pk).delete()
