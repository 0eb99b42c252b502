"""Validates and patches documents: the stored attributes of a user or a group, without its members."""

import contextlib
import re
from typing import Any

import orjson
import pydantic
from django_scim.exceptions import SCIMException
from scim2_models import Context, PatchOp

from accounts.scim import leniency
from accounts.scim.errors import invalid, too_large
from accounts.scim.schemas import CORE, MODELS, Document, parsing

MAX_BODY_BYTES = 2 * 1024 * 1024
MAX_ATTRIBUTE_OPERATIONS = 100

# Providers echo these attributes from our own responses. Okta also makes up a password for every user.
NOT_STORED = {"schemas", "id", "meta", "groups", "members", "password"}
# The escapes of a NUL and of half a surrogate pair, which no database stores. The group is what stays.
_UNSTORABLE = re.compile(rb"(\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w)|\\u(?:0000|[dD][89a-fA-F]\w\w)")


def load(body: bytes) -> Document:
    if len(body) > MAX_BODY_BYTES:
        raise too_large(f"The body is limited to {MAX_BODY_BYTES} bytes.")
    try:
        loaded = orjson.loads(_UNSTORABLE.sub(lambda found: found[1] or rb"\ufffd", body))
    except orjson.JSONDecodeError as error:
        raise invalid(f"The body is not valid JSON: {error}", "invalidSyntax") from None
    if not isinstance(loaded, dict):
        raise invalid("The body must be a JSON object.", "invalidSyntax")
    return loaded


def lowered(mapping: Document) -> Document:
    """The mapping with lower-case keys, since SCIM's attribute names ignore case."""
    return {name.lower(): value for name, value in mapping.items()}


def storable(attributes: Document) -> Document:
    return {name: value for name, value in attributes.items() if name.lower() not in NOT_STORED}


def validated(kind: str, body: Document) -> Document:
    attributes = leniency.mended(leniency.fitted(storable(body)))
    with parsing():
        try:
            return _created(kind, attributes)
        except pydantic.ValidationError as error:
            return _created(kind, leniency.without_invalid(attributes, error))


def patched(kind: str, document: Document, operations: list[Document]) -> Document:
    if len(operations) > MAX_ATTRIBUTE_OPERATIONS:
        raise too_large(f"A PATCH is limited to {MAX_ATTRIBUTE_OPERATIONS} operations on attributes.")
    for operation in operations:
        try:
            document = _applied(kind, document, operation)
        except SCIMException as error:
            if not leniency.may_pass_over(kind, operation["path"], error):
                raise
            if operation["op"] == "replace":
                # The old value is no longer true, and an old address would still count as proof.
                with contextlib.suppress(SCIMException):
                    document = _applied(kind, document, {"op": "remove", "path": operation["path"]})
    return document


def _created(kind: str, attributes: Document) -> Document:
    body = {**attributes, "schemas": [CORE[kind]]}
    return _dump(MODELS[kind].model_validate(body, scim_ctx=Context.RESOURCE_CREATION_REQUEST))


def _applied(kind: str, document: Document, operation: Document) -> Document:
    leniency.check_size(operation)
    model, patch_op = MODELS[kind], PatchOp.__class_getitem__(MODELS[kind])
    with parsing():
        resource = model.model_validate({**document, "schemas": [CORE[kind]]})
        request = {"schemas": [PatchOp.__schema__], "Operations": [leniency.mended(operation)]}
        patch_op.model_validate(request, scim_ctx=Context.RESOURCE_PATCH_REQUEST).patch(resource)
        return _dump(resource)


def _dump(resource: Any) -> Document:
    return leniency.fitted(_pruned(storable(resource.model_dump(mode="json", exclude_none=True))) or {})


def _pruned(value: Any) -> Any:
    """Drops nulls, empty lists and empty objects, which all mean unassigned (RFC 7643 §2.5)."""
    if isinstance(value, dict):
        return {name: kept for name, item in value.items() if (kept := _pruned(item)) is not None} or None
    if isinstance(value, list):
        return [kept for item in value if (kept := _pruned(item)) is not None] or None
    return value
