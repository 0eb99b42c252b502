"""What earlier imports from the same source brought in."""

import secrets
from collections.abc import Iterable, Iterator
from typing import Any

from django.utils.crypto import salted_hmac

from accounts.models import ImportedItem, User
from llmflow.importers.wanted import Wanted

ROWS_AT_ONCE = 500


class Memory:
    def __init__(self, wanted: Wanted) -> None:
        self._program = wanted.program
        self._source = self._find_source(wanted)
        stored = ImportedItem.objects.filter(source=self._source).select_related("user")
        self._items = {(item.kind, item.fingerprint): item for item in stored}
        self._asked: set[tuple[str, str]] = set()
        self._changed: dict[tuple[str, str], ImportedItem] = {}

    def recall(self, kind: str, name: object) -> ImportedItem | None:
        self._asked.add(identity := self._identity(kind, name))
        return self._items.get(identity)

    def keep(self, kind: str, name: object, state: dict[str, Any], user: User | None = None) -> None:
        identity = self._identity(kind, name)
        if identity not in self._items or self._items[identity].state != state:
            self._changed[identity] = ImportedItem(
                source=self._source, kind=kind, fingerprint=identity[1], state=state, user=user
            )

    def gone(self, kind: str) -> Iterator[ImportedItem]:
        """Those that were not recalled, and so have left the source."""
        return (item for key, item in self._items.items() if item.kind == kind and key not in self._asked)

    def save(self) -> None:
        ImportedItem.objects.bulk_create(
            self._changed.values(),
            ROWS_AT_ONCE,
            update_conflicts=True,
            update_fields=["state"],
            unique_fields=["source", "kind", "fingerprint"],
        )

    def fingerprint(self, name: object) -> str:
        text = "\n".join([self._program, *(name if isinstance(name, tuple) else [str(name)])])
        return salted_hmac("llmflow.import", text, algorithm="sha256").hexdigest()

    def _identity(self, kind: str, name: object) -> tuple[str, str]:
        return kind, self.fingerprint(name)

    def _find_source(self, wanted: Wanted) -> str:
        """A database's address would not do, since the next import may read a copy of it."""
        if wanted.installation:
            return f"{self._program}-{self.fingerprint(wanted.installation)[:16]}"
        teams = {id_: team for id_, team in wanted.teams.items() if not team.is_made_up}
        held: dict[str, Iterable[str]] = {"key": wanted.keys, "team": teams, "org": wanted.orgs}
        own = {self._identity(kind, name) for kind, names in held.items() for name in names}
        earlier = ImportedItem.objects.filter(kind__in=held).order_by("pk")
        for source, *identity in earlier.values_list("source", "kind", "fingerprint"):
            if tuple(identity) in own:
                return source
        return f"{self._program}-{secrets.token_hex(8)}"
