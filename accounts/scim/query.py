"""What a request asks to see: which resources, which page, and which attributes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from accounts.scim.errors import invalid
from accounts.scim.schemas import ENTERPRISE, Document, short_path

# Attribute names in lower case, each with the sub-attributes that were asked for, or None for all.
Names: TypeAlias = dict[str, "Names | None"]

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 200
MAX_START = 2**31
MAX_NAMES = 100
ALWAYS_RETURNED = ("schemas", "id")


@dataclass(frozen=True, kw_only=True)
class Query:
    filter: str | None = None
    start: int = 1
    count: int = DEFAULT_PAGE_SIZE
    attributes: Names = field(default_factory=dict)
    excluded: Names = field(default_factory=dict)

    @classmethod
    def read(cls, parameters: Mapping[str, Any]) -> Self:
        """From a query string or a search's body. Numbers out of range are clamped, as RFC 7644 asks."""
        given = {name.lower(): value for name, value in parameters.items() if value is not None}
        if not isinstance(given.get("filter", ""), str):
            raise invalid("The filter must be text.", "invalidFilter")
        return cls(
            filter=given.get("filter"),
            start=min(max(_integer(given, "startIndex", 1), 1), MAX_START),
            count=min(max(_integer(given, "count", DEFAULT_PAGE_SIZE), 0), MAX_PAGE_SIZE),
            attributes=_names(given, "attributes"),
            excluded=_names(given, "excludedAttributes"),
        )

    @property
    def selects(self) -> bool:
        return bool(self.attributes or self.excluded)

    def wants(self, attribute: str) -> bool:
        is_excluded = attribute in self.excluded and self.excluded[attribute] is None
        return not is_excluded and (attribute in self.attributes or not self.attributes)

    def select_attributes(self, document: Document) -> Document:
        shown = _pick(document, self.attributes) if self.attributes else document
        return {name: document[name] for name in ALWAYS_RETURNED} | _omit(shown, self.excluded)


def _integer(given: Document, name: str, default: int) -> int:
    try:
        return int(str(given.get(name.lower(), default)))
    except ValueError:
        raise invalid(f"{name} must be a whole number.") from None


def _names(given: Document, parameter: str) -> Names:
    listed = given.get(parameter.lower(), [])
    listed = listed.split(",") if isinstance(listed, str) else listed
    if not isinstance(listed, list) or len(listed) > MAX_NAMES or not all(isinstance(n, str) for n in listed):
        raise invalid(f"{parameter} must be a list of {MAX_NAMES} names at most.")
    names: Names = {}
    for path in filter(None, map(str.strip, listed)):
        _insert(names, *_steps(short_path(path)))
    return names


def _steps(path: str) -> list[str]:
    extension = ENTERPRISE.lower()
    if path.startswith(f"{extension}:"):
        return [extension, *path.removeprefix(f"{extension}:").split(".", 1)]
    return [path] if path == extension else path.split(".", 1)


def _insert(names: Names, first: str, *rest: str) -> None:
    if not rest:
        names[first] = None
    elif (inner := names.setdefault(first, {})) is not None:
        _insert(inner, *rest)


def _pick(value: Any, names: Names | None) -> Any:
    if names is None:
        return value
    if isinstance(value, list):
        return [picked for entry in value if (picked := _pick(entry, names))]
    if not isinstance(value, dict):
        return {}
    picked = {name: _pick(item, names[name.lower()]) for name, item in value.items() if name.lower() in names}
    return {name: item for name, item in picked.items() if item not in ({}, [])}


def _omit(value: Any, names: Names | None) -> Any:
    if names and isinstance(value, list):
        return [_omit(entry, names) for entry in value]
    if not names or not isinstance(value, dict):
        return value
    return {
        name: _omit(item, inner)
        for name, item in value.items()
        if (inner := names.get(name.lower(), {})) is not None
    }
