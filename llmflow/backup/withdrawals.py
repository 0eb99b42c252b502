"""Access that was withdrawn after a backup was taken, which restoring it must not give back."""

from collections.abc import Callable
from typing import Any

from accounts.actor import Actor
from accounts.identity.models import LoginLink, Session
from accounts.models import (
    Address,
    AdminToken,
    Erasure,
    Invitation,
    Key,
    Mail,
    Offboarding,
    Organisation,
    Project,
    ProviderGroups,
    RoleBinding,
    RotationSchedule,
    Team,
    User,
)
from accounts.models.keys import UNKNOWN_HOLDERS
from accounts.scim.models import Membership, Resource
from accounts.scim.services.users import update_user
from accounts.services import cascade, keys, offboarding, people, tokens, tree
from accounts.services.base import locked_transaction
from llmflow.core.db.migrations import existing_columns
from llmflow.leavers import erasure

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
# A table whose rows give access: the columns that tell them apart, and those that say what each gives.
# A schedule counts, since it names where secrets go and holds the seed of one that is on its way there.
GRANTS: list[tuple[Any, list[str], list[str]]] = [
    (Session, ["secret_hash"], ["claims"]),
    (LoginLink, ["secret_hash"], []),
    (Invitation, ["secret_hash"], []),
    (Address, ["user_id", "address", "source", "org_id"], []),
    # So that what was sent since is not sent again.
    (Mail, ["id"], ["due_at", "sent_at", "sealed"]),
    (ProviderGroups, ["user_id", "source", "team_id", "org_id"], ["claims"]),
    (Membership, ["group_id", "member_id"], []),
    (RotationSchedule, ["key_id"], ["every", "grace_period", "target", "due_at", "seed"]),
]
ROLE = ("user", "role", "org", "team", "source")
HASHES = ["secret_hash", "previous_secret_hash", "next_secret_hash"]
# For each secret, the column of who was shown it, and that of who else could have it.
HOLDERS = {
    "secret_given_to_id": "secret_shared_with",
    "previous_secret_given_to_id": "previous_secret_shared_with",
}
# Columns that a key keeps if the first of them is set.
KEY_STATES = [
    ["rotated_at", "previous_expires_at", *HASHES, *HOLDERS, *HOLDERS.values()],
    ["next_secret_hash"],
    ["suspended_at", "suspended_by", "suspension_note"],
    ["marked_at", "marked_reach", "marked_in_id", "signing_seed"],
]

Row = dict[str, Any]


class Withdrawals:
    def __init__(self) -> None:
        """Reads the database that is about to be replaced. It may not be migrated, so columns are named."""
        self._ended = {
            (table, column): set(table.objects.exclude(**{column: None}).values_list("pk", flat=True))
            for table, column, _ in ENDINGS
        }
        self._key_states: list[Row] = [
            state
            for columns in KEY_STATES
            if _existing(Key, columns[:1])
            for state in Key.objects.exclude(**{columns[0]: None}).values("id", *_existing(Key, columns))
        ]
        self._offboarded = _rows(Offboarding, "user_id", "org_id", readmitted_at=None)
        self._erased = _rows(Erasure, "user_id")
        self._roles = set(RoleBinding.objects.values_list(*ROLE))
        ending = RoleBinding.objects.exclude(ends_at=None).values_list("pk", "ends_at")
        self._ends = list(ending) if _existing(RoleBinding, ["ends_at"]) else []
        self._grants: dict[Any, list[Row]] = {
            table: list(table.objects.values(*columns))
            for table, identity, given in GRANTS
            if (columns := _existing(table, identity + given))
        }

    def repeat(self, actor: Actor) -> None:
        """Makes the same withdrawals in the restored database."""
        for table, column, end in ENDINGS:
            in_force = table.objects.filter(**{column: None}).values_list("pk", flat=True)
            for pk in self._ended[table, column].intersection(in_force):
                end(actor, table.objects.get(pk=pk))
        self._copy_key_states()
        for pk, *role in list(RoleBinding.objects.values_list("pk", *ROLE)):
            if tuple(role) not in self._roles:
                with locked_transaction():
                    cascade.remove_roles(actor, RoleBinding.objects.filter(pk=pk))
        for pk, ends_at in self._ends:
            RoleBinding.objects.filter(pk=pk).exclude(ends_at__lt=ends_at).update(ends_at=ends_at)
        for table, identity, _ in GRANTS:
            if table in self._grants:
                _keep_only(table, identity, self._grants[table])
        # Or the provider's next change to such a person, of whatever attribute, would reactivate them.
        for user in Resource.objects.filter(person__deactivated_at__isnull=False, document__active=True):
            update_user(actor, user, user.document | {"active": False})
        self._repeat_for_leavers(actor)

    def _repeat_for_leavers(self, actor: Actor) -> None:
        for user_id, org_id in self._offboarded:
            user, org = (
                User.objects.filter(pk=user_id).first(),
                Organisation.objects.filter(pk=org_id).first(),
            )
            if user and org:
                offboarding.offboard(actor, user, org)
        for (user_id,) in self._erased:
            if user := User.objects.filter(pk=user_id, erasure=None).first():
                erasure.erase(actor, user)

    def _copy_key_states(self) -> None:
        restored_people = set(User.objects.values_list("pk", flat=True))
        restored_orgs = set(Organisation.objects.values_list("pk", flat=True))
        for state in self._key_states:
            if "marked_in_id" in state and state["marked_in_id"] not in restored_orgs:
                state["marked_in_id"] = None
            for given_to in state.keys() & HOLDERS:
                shared_with = HOLDERS[given_to]
                if {state[given_to], *state.get(shared_with, [])} - restored_people - {None}:
                    state[shared_with] = [UNKNOWN_HOLDERS]
                if state[given_to] not in restored_people:
                    state[given_to] = None
            Key.objects.filter(pk=state["id"]).update(**state)


def _rows(table: Any, *columns: str, **conditions: Any) -> list[tuple[Any, ...]]:
    is_there = existing_columns(table._meta.db_table)
    return list(table.objects.filter(**conditions).values_list(*columns)) if is_there else []


def _existing(table: Any, columns: list[str]) -> list[str]:
    present = existing_columns(table._meta.db_table)
    return [column for column in columns if column in present]


def _keep_only(table: Any, identity: list[str], rows: list[Row]) -> None:
    """Deletes the table's rows that are not among these, and gives the others their values."""
    # A column that the replaced database did not have yet would have been null there.
    kept = {tuple(map(row.get, identity)): row for row in rows}
    for restored in list(table.objects.values()):
        same = table.objects.filter(**{column: restored[column] for column in identity})
        if not (row := kept.get(tuple(map(restored.get, identity)))):
            same.delete()
        elif restored | row != restored:
            same.update(**row)
