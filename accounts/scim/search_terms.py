"""Turns a resource's document into the `Term` rows that filters search."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from scim2_models import Path

from accounts.scim.models import MAX_INDEXED_LENGTH, Resource, Term, without_case
from accounts.scim.schemas import ENTERPRISE, MODELS, Document


def index(resource: Resource) -> None:
    resource.terms.all().delete()
    Term.objects.bulk_create(terms_of(resource))


def terms_of(resource: Resource) -> list[Term]:
    return [
        Term(resource=resource, path=path, position=position, text=text[:MAX_INDEXED_LENGTH])
        for path, position, value in _leaves(resource.document)
        if (text := comparable(value, _is_case_exact(resource.kind, path)))
    ]


def comparable(value: object, case_exact: bool) -> str:
    return value if case_exact and isinstance(value, str) else without_case(str(value))


def _leaves(document: Document, prefix: str = "", position: int = 0) -> Iterator[tuple[str, int, Any]]:
    for name, value in document.items():
        path = prefix + name.lower()
        if isinstance(value, list):
            for number, entry in enumerate(value):
                yield from _leaves(entry, f"{path}.", number)
        elif isinstance(value, dict):
            yield from _leaves(value, path + (":" if name == ENTERPRISE else "."))
        else:
            yield path, position, value


@cache
def _is_case_exact(kind: str, path: str) -> bool:
    """Documents are validated, so only the schemas' own paths get here, which bounds the cache."""
    return Path.__class_getitem__(MODELS[kind])(path).resolve().case_exact
