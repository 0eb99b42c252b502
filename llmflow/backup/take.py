"""Takes a backup beside a running gateway."""

import contextlib
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import orjson
from django.conf import settings
from django.db import connection
from django.db.migrations.recorder import MigrationRecorder
from django.utils import timezone

from accounts import audit
from accounts.models import AuditHead
from llmflow.backup import postgres, sqlite, stored_files
from llmflow.backup.archive import MANIFEST, Manifest, Refused, reading
from llmflow.core import files, secret_key
from llmflow.core.data_dir import SECRET_KEY, SPOOL
from llmflow.core.db.migrations import existing_columns


def take_backup(path: Path, scratch: Path, *, with_files: bool = True) -> AuditHead:
    """Replaces `path` only with a whole backup whose log verifies, and goes on from the one that it held."""
    if not existing_columns(AuditHead._meta.db_table):
        raise Refused("the database has never been used")
    database = sqlite if connection.vendor == "sqlite" else postgres
    draft = scratch / "backup.zip"
    with ZipFile(draft, "w", ZIP_DEFLATED, compresslevel=1) as archive:
        # Before the snapshot: a record leaves the spool only once it is stored, so it is in one or both.
        _save_spool(archive)
        with database.snapshot(scratch):
            head = audit.verify()
            _check_replaceable(path)
            migrations = list(MigrationRecorder.Migration.objects.order_by("pk").values_list("app", "name"))
            manifest = Manifest(connection.vendor, timezone.now().isoformat(), str(head), migrations)
            manifest.check_version()
            database.save(archive, manifest)
        if with_files:
            stored_files.save(archive)
        if not (key := secret_key.current().value):
            raise Refused("the database has never been used")
        # An entry that is made like this is unpacked with mode 600.
        archive.writestr(ZipInfo(SECRET_KEY), key + "\n")
        archive.writestr(MANIFEST, orjson.dumps(manifest))
    files.move_into_place(draft, path)
    return head


def _save_spool(archive: ZipFile) -> None:
    for path in (settings.DATA_DIR / SPOOL).glob("*"):
        with contextlib.suppress(FileNotFoundError):
            archive.writestr(f"{SPOOL}/{path.name}", path.read_bytes())


def _check_replaceable(path: Path) -> None:
    """After a loss, the next night's backup of the new, empty database must not destroy the good one."""
    if path.exists():
        with reading(path) as (_, earlier):
            if not audit.reaches(earlier.head):
                raise Refused(
                    f"{path} holds audit entries that this database lacks, so it is of another installation, "
                    "or this one has lost data; restore it, move it away, or name another file"
                )
