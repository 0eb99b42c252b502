"""Mends or drops what a directory holds in the wrong form, unless access depends on it.

Refusing the write instead would also refuse the `"active": false` that came with it.
"""

from typing import Any

import orjson
import pydantic
from django_scim.exceptions import SCIMException
from scim2_models import Path

from accounts.scim.errors import invalid, too_large
from accounts.scim.models import ResourceKind
from accounts.scim.schemas import MODELS, Document, parsing

MAX_DOCUMENT_BYTES = 32 * 1024
MAX_ENTRIES = 100

# What says who someone is, and whether they may come in.
_ESSENTIAL = {"username", "active", "externalid"}


def mended(value: Any) -> Any:
    """With numbers as text, since no attribute is a number, and with one primary entry in each list."""
    if isinstance(value, dict):
        return {name: mended(item) for name, item in value.items()}
    if isinstance(value, list):
        entries = [mended(item) for item in value[:MAX_ENTRIES]]
        primary = [(entry, name) for entry in entries for name in _marks_of_primary(entry)]
        for entry, name in primary[1:]:
            del entry[name]
        return entries
    return str(value) if type(value) in (int, float) else value


def fitted(attributes: Document) -> Document:
    """Within the limits, by cutting long lists and then dropping the largest attributes, such as a photo."""
    kept = {
        name: value[:MAX_ENTRIES] if isinstance(value, list) else value for name, value in attributes.items()
    }
    if (excess := _size(kept) - MAX_DOCUMENT_BYTES) > 0:
        sizes = {name: _size({name: value}) - 1 for name, value in kept.items() if not _is_essential(name)}
        for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
            del kept[name]
            if (excess := excess - sizes[name]) <= 0:
                break
        check_size(kept)
    return kept


def without_invalid(attributes: Document, error: pydantic.ValidationError) -> Document:
    """Without the values that the error is about, if they are not essential."""
    wrong = {tuple(str(step).lower() for step in each["loc"]) for each in error.errors(include_input=False)}

    def kept(value: Any, path: tuple[str, ...]) -> Any:
        if isinstance(value, list):
            return list(kept(dict(enumerate(value)), path).values())
        if not isinstance(value, dict):
            return value
        paths = {name: (*path, str(name).lower()) for name in value}
        return {
            name: kept(value[name], inner)
            for name, inner in paths.items()
            if inner not in wrong or _is_essential(inner[0])
        }

    return dict(kept(attributes, ()))


def may_pass_over(kind: str, path: str, error: SCIMException) -> bool:
    """Whether a PATCH's operation failed for its value, in an attribute that is not essential."""
    if kind != ResourceKind.USER or not (
        error.scim_type in ("invalidValue", "noTarget") or error.status == 413
    ):
        return False
    with parsing():
        parsed = Path.__class_getitem__(MODELS[kind])(path)
        binding = parsed.resolve()
    # The path may be the whole of the core schema.
    return (
        not _is_essential(binding.field_name.replace("_", ""))
        if binding
        else parsed.model is not MODELS[kind]
    )


def check_size(attributes: Document) -> None:
    """The limit also bounds how long pydantic's validation can stall this process's streams."""
    if _size(attributes) > MAX_DOCUMENT_BYTES:
        raise too_large(f"Attributes other than members are limited to {MAX_DOCUMENT_BYTES} bytes.")


def _size(attributes: Document) -> int:
    try:
        return len(orjson.dumps(attributes))
    except orjson.JSONEncodeError:
        raise invalid("The body is nested too deeply.", "invalidSyntax") from None


def _is_essential(name: str) -> bool:
    return name.lower() in _ESSENTIAL


def _marks_of_primary(entry: object) -> list[str]:
    fields = entry.items() if isinstance(entry, dict) else ()
    return [
        name for name, value in fields if name.lower() == "primary" and str(value).lower() in ("true", "1")
    ]
