"""Carries out an import. A plan is the same work, rolled back, so it cannot differ from what is applied."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from django.core.exceptions import ValidationError
from django.db import connection, transaction

from accounts import audit
from accounts.actor import Actor
from accounts.changes import announced_as_one
from accounts.models.imports import IMPORT_TARGET
from accounts.services.base import locked_transaction
from llmflow.backup.sqlite import snapshot
from llmflow.importers.memory import Memory
from llmflow.importers.report import Report
from llmflow.importers.sources import ImportFailed
from llmflow.importers.steps import budgets, keys, people, tree
from llmflow.importers.steps.work import Track, Work
from llmflow.importers.wanted import Wanted

STEPS = (
    tree.import_orgs,
    tree.import_teams,
    tree.import_projects,
    people.import_people,
    people.import_roles,
    keys.import_keys,
    budgets.import_budgets,
)


def run_import(wanted: Wanted, report: Report, track: Track, *, apply: bool) -> Work:
    """All or nothing. Raises `ImportFailed`."""
    actor = Actor.operator()
    try:
        with (
            contextlib.nullcontext() if apply else _out_of_the_way(),
            locked_transaction(),
            announced_as_one(),
        ):
            work = Work(actor, wanted, Memory(wanted), report, track)
            for step in STEPS:
                step(work)
            work.memory.save()
            if report.changes:
                counts = {heading: len(subjects) for heading, subjects in report.changes.items()}
                audit.record(actor, "import.applied", IMPORT_TARGET, after={"from": wanted.program, **counts})
            if not apply:
                transaction.set_rollback(True)
    except ValidationError as error:
        raise ImportFailed(" ".join(error.messages)) from None
    return work


@contextlib.contextmanager
def _out_of_the_way() -> Iterator[None]:
    """SQLite has one writer, so a plan is made on a copy, or a gateway could store no record meanwhile."""
    if connection.vendor == "sqlite":
        with tempfile.TemporaryDirectory() as scratch, snapshot(Path(scratch)):
            yield
    else:
        yield
