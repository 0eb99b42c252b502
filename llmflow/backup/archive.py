"""The backup's file: a zip archive, whose checksums show any damage when it is read."""

import contextlib
import shutil
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import orjson
from django.db.migrations.loader import MigrationLoader

from accounts.models import AuditHead

FORMAT = 1
MANIFEST = "manifest.json"


class Refused(Exception):
    """Its text names the cause. The database and the last backup are as they were."""


@dataclass
class Manifest:
    # Django's name for the database: "sqlite" or "postgresql".
    vendor: str
    taken_at: str
    audit_head: str
    migrations: list[tuple[str, str]]
    # For PostgreSQL: each table's columns, and the table, column and last value of each sequence.
    columns: dict[str, list[str]] = field(default_factory=dict)
    sequences: list[tuple[str, str, int]] = field(default_factory=list)
    format: int = FORMAT

    def check_version(self) -> None:
        known = MigrationLoader(None).graph.nodes
        if unknown := [f"{app}.{name}" for app, name in self.migrations if (app, name) not in known]:
            raise Refused(f"migration {unknown[0]} belongs to a later version of llmflow; install that")

    @property
    def head(self) -> AuditHead:
        number, _, digest = self.audit_head.partition(":")
        return AuditHead(number=int(number), digest=digest)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[tuple[ZipFile, Manifest]]:
    try:
        with ZipFile(path) as archive:
            yield archive, _manifest(archive)
    except (BadZipFile, zlib.error, EOFError) as error:
        raise Refused(f"{path} is damaged, or is no backup ({error})") from None


def _manifest(archive: ZipFile) -> Manifest:
    try:
        fields = orjson.loads(archive.read(MANIFEST))
        if fields["format"] != FORMAT:
            raise Refused(f"{archive.filename} was made by a later version of llmflow; install that")
        return Manifest(**fields)
    except (KeyError, TypeError, ValueError):
        raise BadZipFile(f"it lacks llmflow's {MANIFEST}") from None


def extract(archive: ZipFile, name: str, path: Path) -> None:
    with archive.open(name) as source, path.open("wb") as target:
        shutil.copyfileobj(source, target)
