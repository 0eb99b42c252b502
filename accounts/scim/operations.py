"""Splits a PATCH's operations: those on members go to the database, and the rest to scim2-models."""

from collections.abc import Iterator

from django.db.models import Q
from django_scim.constants import VALID_PATCH_OPS
from scim2_models import Path

from accounts.scim import filters
from accounts.scim.documents import NOT_STORED, lowered
from accounts.scim.errors import invalid, too_large
from accounts.scim.models import ResourceKind
from accounts.scim.schemas import ENTERPRISE, MODELS, Document, as_manager, parsing, short_path
from accounts.scim.services.groups import MemberChange

MAX_OPERATIONS = 1000
MAX_PATH_LENGTH = 1024
MANAGER = f"{ENTERPRISE}:manager"


def split(kind: str, operations: object) -> tuple[list[Document], list[MemberChange]]:
    if not operations or not isinstance(operations, list):
        raise invalid("Operations must be a list of one or more operations.", "invalidSyntax")
    on_attributes, on_members = [], []
    for number, (op, path, given) in enumerate(step for entry in operations for step in _steps(entry)):
        if number == MAX_OPERATIONS:
            raise too_large(f"A PATCH is limited to {MAX_OPERATIONS} operations.")
        if len(path) > MAX_PATH_LENGTH:
            raise invalid(f"A path is limited to {MAX_PATH_LENGTH} characters.", "invalidPath")
        if kind == ResourceKind.GROUP and (change := _on_members(op, path, given)):
            on_members.append(change)
        elif short_path(path) != "password":
            on_attributes.append(_on_attribute(op, path, given))
    return on_attributes, on_members


def member_ids(members: object) -> list[str]:
    entries = members if isinstance(members, list) else [] if members is None else [members]
    ids = [lowered(entry).get("value") if isinstance(entry, dict) else None for entry in entries]
    if not all(isinstance(scim_id, str) for scim_id in ids):
        raise invalid('Each member must be an object with an id as its "value".')
    return list(dict.fromkeys(map(str, ids)))


def _steps(operation: object) -> Iterator[tuple[str, str, Document]]:
    """Yields the op, the path and any `value`. An operation without a path yields once for each attribute."""
    fields = lowered(operation) if isinstance(operation, dict) else {}
    op, path = str(fields.get("op")).lower(), fields.get("path")
    if op not in VALID_PATCH_OPS:
        raise invalid('Each operation must have an "op" of add, remove or replace.', "invalidSyntax")
    if not isinstance(path, str | None):
        raise invalid("A path must be text.", "invalidPath")
    if path:
        yield op, path, {"value": fields["value"]} if "value" in fields else {}
    elif op == "remove":
        raise invalid("A remove needs a path.", "noTarget")
    elif not isinstance(fields.get("value"), dict):
        raise invalid("An operation with no path needs an object as its value.")
    else:
        for name, value in fields["value"].items():
            if name.lower() == "members" or name.lower() not in NOT_STORED:
                yield op, name, {"value": value}


def _on_members(op: str, text: str, given: Document) -> MemberChange | None:
    with parsing():
        path = Path.__class_getitem__(MODELS[ResourceKind.GROUP])(text)
        binding = path.resolve()
    if path.model and op != "remove":
        # The path is a whole schema. scim2-models would read members from the value, and they would be lost.
        raise invalid("Name an attribute, or leave the path out.", "invalidPath")
    if binding is None or binding.field_name != "members":
        return None
    if binding.sub_field_name or (path.value_filter and op != "remove"):
        raise invalid("A member can be added or removed, but not edited.", "mutability")
    if path.value_filter:
        return MemberChange(op, matching=filters.members_matching(path.value_filter))
    if op == "remove" and given.get("value") is None:
        return MemberChange(op, matching=Q())
    if not given:
        raise invalid(f"To {op} members, give a value.")
    return MemberChange(op, member_ids(given["value"]))


def _on_attribute(op: str, path: str, given: Document) -> Document:
    if path.lower() in ("manager", MANAGER.lower()):
        path, given = MANAGER, {name: as_manager(value) for name, value in given.items()}
    if op == "remove" and not isinstance(given.get("value"), list):
        # Entra ID repeats the value that it is removing.
        given = {}
    elif op == "add" and given == {"value": None}:
        op = "replace"
    return {"op": op, "path": path, **given}
