"""Validates and patches documents: the stored attributes of a user or a group, without its members."""

from typing import Any

import orjson
from scim2_models import Context, PatchOp

from accounts.scim.errors import invalid, too_large
from accounts.scim.schemas import CORE, MODELS, Document, parsing

MAX_BODY_BYTES = 2 * 1024 * 1024
MAX_DOCUMENT_BYTES = 32 * 1024
MAX_ENTRIES = 100
MAX_ATTRIBUTE_OPERATIONS = 100

# Providers echo these attributes from our own responses. Okta also makes up a password for every user.
NOT_STORED = {"schemas", "id", "meta", "groups", "members", "password"}


def load(body: bytes) -> Document:
    if len(body) > MAX_BODY_BYTES:
        raise too_large(f"The body is limited to {MAX_BODY_BYTES} bytes.")
    try:
        loaded = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise invalid(f"The body is not valid JSON: {error}", "invalidSyntax") from None
    if not isinstance(loaded, dict):
        raise invalid("The body must be a JSON object.", "invalidSyntax")
    if rb"\u0000" in body.replace(rb"\\", b""):
        raise invalid("Text may not hold a NUL character.")
    return loaded


def lowered(mapping: Document) -> Document:
    """The mapping with lower-case keys, since SCIM's attribute names ignore case."""
    return {name.lower(): value for name, value in mapping.items()}


def storable(attributes: Document) -> Document:
    return {name: value for name, value in attributes.items() if name.lower() not in NOT_STORED}


def validated(kind: str, body: Document) -> Document:
    attributes = storable(body)
    _check_size(attributes)
    with parsing():
        resource = MODELS[kind].model_validate(
            {**attributes, "schemas": [CORE[kind]]}, scim_ctx=Context.RESOURCE_CREATION_REQUEST
        )
        return _dump(resource)


def patched(kind: str, document: Document, operations: list[Document]) -> Document:
    if not operations:
        return document
    if len(operations) > MAX_ATTRIBUTE_OPERATIONS:
        raise too_large(f"A PATCH is limited to {MAX_ATTRIBUTE_OPERATIONS} operations on attributes.")
    _check_size(operations)
    model, patch_op = MODELS[kind], PatchOp.__class_getitem__(MODELS[kind])
    with parsing():
        resource = model.model_validate({**document, "schemas": [CORE[kind]]})
        request = {"schemas": [PatchOp.__schema__], "Operations": operations}
        patch_op.model_validate(request, scim_ctx=Context.RESOURCE_PATCH_REQUEST).patch(resource)
        return _dump(resource)


def _dump(resource: Any) -> Document:
    document = _pruned(storable(resource.model_dump(mode="json", exclude_none=True))) or {}
    _check_size(document)
    for name, value in document.items():
        if isinstance(value, list) and len(value) > MAX_ENTRIES:
            raise invalid(f"{name} is limited to {MAX_ENTRIES} entries.")
    return document


def _pruned(value: Any) -> Any:
    """Drops nulls, empty lists and empty objects, which all mean unassigned (RFC 7643 §2.5)."""
    if isinstance(value, dict):
        return {name: kept for name, item in value.items() if (kept := _pruned(item)) is not None} or None
    if isinstance(value, list):
        return [kept for item in value if (kept := _pruned(item)) is not None] or None
    return value


def _check_size(attributes: object) -> None:
    """The limit also bounds how long pydantic's validation can stall this process's streams."""
    try:
        size = len(orjson.dumps(attributes))
    except orjson.JSONEncodeError:
        raise invalid("The body is nested too deeply.", "invalidSyntax") from None
    if size > MAX_DOCUMENT_BYTES:
        raise too_large(f"Attributes other than members are limited to {MAX_DOCUMENT_BYTES} bytes.")
