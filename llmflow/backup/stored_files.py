"""The files of batches in a backup. Their parts are copied as they are, sealed."""

import re
from zipfile import ZIP_STORED, ZipFile

from llmflow.backup.archive import Refused
from llmflow.core import config
from llmflow.core.db.migrations import existing_columns
from proxy.batches import sharing, storage
from proxy.batches.files import ID
from proxy.batches.models import File

FOLDER = "files/"
_STORED_NAME = re.compile(rf"{ID.pattern}/\d+|{sharing.MARK.pattern}")


def save(archive: ZipFile) -> None:
    """After the snapshot, so that each file which that lists is whole, unless it has been deleted since."""
    if not (existing_columns(File._meta.db_table) and File.objects.exists()):
        return
    try:
        store = storage.current()
        if advice := sharing.misplaced(store, config.current()):
            raise storage.StorageFailed(advice)
        _save(archive, store, sharing.marked_name())
        for file_id in list(File.objects.undestroyed().filter(is_draft=False).values_list("pk", flat=True)):
            for name in store.listing(file_id)[1]:
                _save(archive, store, f"{file_id}/{name}")
    except storage.StorageFailed as error:
        raise Refused(f"{error}. To leave the files of batches out, add --without-files") from None


def _save(archive: ZipFile, store: storage.Store, name: str) -> None:
    if (content := store.get(name)) is not None:
        archive.writestr(FOLDER + name, content, ZIP_STORED)


def put_back(archive: ZipFile) -> None:
    """It only adds to the storage, so the present database loses nothing if the restore then fails."""
    try:
        for member in archive.namelist():
            if member.startswith(FOLDER) and _STORED_NAME.fullmatch(name := member.removeprefix(FOLDER)):
                storage.current().put(name, archive.read(member))
    except storage.StorageFailed as error:
        raise Refused(f"cannot store the files of batches: {error}") from None
