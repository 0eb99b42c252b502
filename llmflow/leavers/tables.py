"""How one table is searched for a person, for their erasure and for the download of what is held."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

from django.db import models
from django.db.models import Q, QuerySet, Value

from accounts.models import Organisation, Project, Team
from llmflow.leavers.redaction import Redactor, each_text
from llmflow.leavers.traces import Traces

ROWS_PER_QUERY = 1000


@dataclass(frozen=True)
class Table:
    """Each group of columns is written as their names, with spaces between."""

    model: type[models.Model]
    # The rows that are about the person.
    theirs: Callable[[Traces], Q] | None = None
    _: KW_ONLY
    # Rows that bear their name or address, and may be about someone else. They are never downloaded.
    alike: Callable[[Traces], Q] | None = None
    # Whether erasure deletes those rows. If not, it gives them `then`.
    deleted: bool = False
    then: Mapping[str, Any] = field(default_factory=dict)
    # Can name only the person whose row it is. In a row that stays, it is emptied.
    own: str = ""
    # Free text. It is emptied in their rows too, and in any other row whatever names them is replaced.
    text: str = ""
    # Like `text`, but others' rows share it, or it says who made the row, so it is never emptied.
    searched: str = ""
    # The path to the name of the organisation in which a row's `text` and `searched` were written.
    written_in: str = ""
    # The name of a thing that others depend on, so it stays. The preview lists any that is named after them.
    labels: str = ""
    # Names nobody, or refers by number to an account, which stays under a label.
    plain: str = ""
    # Names nobody, and is left out of the download.
    secret: str = ""
    # Can name a person, and has code of its own in `erasure`, `budgets.ledger.erased` or `accounts.mail`.
    special: str = ""

    @property
    def columns(self) -> list[str]:
        return " ".join(
            [self.own, self.text, self.searched, self.labels, self.plain, self.secret, self.special]
        ).split()

    @property
    def _all(self) -> QuerySet[Any]:
        return self.model._base_manager.all()

    def erase(self, redactor: Redactor) -> None:
        for condition in filter(None, (self.theirs, self.alike)):
            theirs = self._all.filter(condition(redactor.traces))
            if self.deleted:
                theirs.delete()
            elif emptied := {name: self._empty(name) for name in f"{self.own} {self.text}".split()} | dict(
                self.then
            ):
                theirs.update(**emptied)
        for name in f"{self.text} {self.searched}".split():
            rows = self._all.exclude(**{name: self._empty(name)})
            for pk, old, org in rows.values_list("pk", name, self.written_in or Value("")):
                replace = partial(_redacted, redactor, self._field(name).max_length, org)
                if (new := each_text(old, replace)) != old:
                    self._all.filter(pk=pk).update(**{name: new})

    def labels_matching(self, pattern: re.Pattern[str]) -> Iterator[str]:
        for name in self.labels.split():
            for value in self._all.values_list(name, flat=True).distinct():
                for label in filter(pattern.search, value if isinstance(value, list) else [value]):
                    yield f"the {name} of the {self.model._meta.verbose_name}: {label}"

    def rows_about(self, traces: Traces) -> Iterator[dict[str, Any]]:
        """With organisations, teams and projects by name."""
        if not self.theirs:
            return
        shown = {
            each.name: f"{each.name}__name"
            if each.related_model in (Organisation, Team, Project)
            else each.attname
            for each in self.model._meta.fields
            if each.name not in self.secret.split()
        }
        # In pages, since a cursor on the server would not last behind PgBouncer.
        rest = every = self._all.filter(self.theirs(traces)).order_by("pk").values("pk", *shown.values())
        while page := list(rest[:ROWS_PER_QUERY]):
            yield from ({name: row[column] for name, column in shown.items()} for row in page)
            rest = every.filter(pk__gt=page[-1]["pk"])

    def _field(self, name: str) -> Any:
        return self.model._meta.get_field(name)

    def _empty(self, name: str) -> Any:
        column = self._field(name)
        if isinstance(column, models.JSONField):
            return column.get_default() if column.has_default() else {}
        return None if column.null else ""


def _redacted(redactor: Redactor, max_length: int | None, org: str, text: str) -> str:
    """The label may be longer than the name that it replaces."""
    return redactor.text(text, org)[:max_length]
