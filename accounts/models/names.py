"""Renames, and what the configuration file last declared.

The ledger, the spool and the audit log keep each name as it was written. Whatever reads them asks `Names`
which names mean the same, so a rename rewrites no history. That is also why a former name stays taken.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self, TypeVar

from django.db import models

from llmflow.core.config.sections import Section

S = TypeVar("S", bound=Section)

# A kind is also the name of the ledger's column that holds such names.
KINDS = ("org", "team", "model", "pool")


class Rename(models.Model):
    """A former name. The row of one that was taken back stays, since the oldest row has the first name."""

    kind = models.CharField(max_length=8, choices={kind: kind for kind in KINDS})
    former = models.CharField(max_length=200)
    current = models.CharField(max_length=200)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["kind", "former"], name="one_rename")]

    def __str__(self) -> str:
        return f"{self.kind} {self.former} is now {self.current}"


class Names:
    """Every rename at one moment. A name that it does not know stands for itself."""

    def __init__(self, renames: Iterable[tuple[str, str, str]] = ()) -> None:
        """Takes each rename's kind, former name and current name, oldest first."""
        self.renames = tuple(renames)
        self._current = {(kind, former): current for kind, former, current in self.renames}
        self._former: dict[tuple[str, str], list[str]] = {}
        for kind, former, current in self.renames:
            self._former.setdefault((kind, current), []).append(former)

    @classmethod
    def load(cls) -> Self:
        return cls(Rename.objects.order_by("pk").values_list("kind", "former", "current"))

    def current(self, kind: str, name: str) -> str:
        return self._current.get((kind, name), name)

    def first(self, kind: str, name: str) -> str:
        """The name that no later rename changes."""
        return self._former.get((kind, self.current(kind, name)), (name,))[0]

    def every(self, kind: str, *names: str) -> set[str]:
        """These names, and all others that mean the same."""
        current = {self.current(kind, name) for name in names}
        return current.union(*(self._former.get((kind, name), ()) for name in current))

    def applied_to(self, block: S) -> S:
        """A block of the file that refers to an `org` or a `team`, with the current name of that."""
        named = {kind: name for kind in ("org", "team") if (name := getattr(block, kind, None))}
        renamed: dict[str, Any] = {kind: self.current(kind, name) for kind, name in named.items()}
        return block if renamed == named else dataclasses.replace(block, **renamed)

    def current_in_sql(self, column: str) -> models.Case | models.F:
        """An expression for the current name of what a column holds. Any column but a kind's is itself."""
        renamed = [
            models.When(models.Q((f"{column}__in", former)), then=models.Value(current))
            for (kind, current), former in self._former.items()
            if kind == column
        ]
        return models.Case(*renamed, default=models.F(column)) if renamed else models.F(column)


NO_RENAMES = Names()


class Declaration(models.Model):
    """The audited values of the file that was loaded last, by any replica. There is one row."""

    values = models.JSONField()

    def __str__(self) -> str:
        return "the last configuration"
