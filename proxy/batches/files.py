"""Finds, writes, reads and deletes stored files. The plain functions query the database."""

import asyncio
import contextlib
import logging
import re
from collections.abc import AsyncGenerator, AsyncIterator

from django.db import transaction

from llmflow.core.db.queries import DatabaseUnavailable, run_query
from proxy.batches import keys, sharing, storage
from proxy.batches.drafts import Draft
from proxy.batches.models import File, Owner
from proxy.batches.models.files import DELETED, DESTROYED, FileQuerySet
from proxy.batches.quota import require_room as require_room
from proxy.errors import ApiError

logger = logging.getLogger(__name__)

ID = re.compile(r"file-[0-9a-f]{24}")


def find(owner: Owner, file_id: str) -> File:
    """Someone else's file looks the same as one that does not exist."""
    if not (file := ID.fullmatch(file_id) and File.objects.of(owner).available().filter(pk=file_id).first()):
        message = "There is no such file. It may have expired. GET /v1/files lists yours."
        raise ApiError(404, "file_not_found", message)
    return file


def delete(file: File) -> None:
    """A batch that is reading it goes on to its end."""
    with transaction.atomic():
        File.objects.filter(pk=file.pk).update(expires_at=DELETED)
        destroy(File.objects.filter(pk=file.pk))


def destroy(files: FileQuerySet) -> int:
    """Leaves those that are in use."""
    return files.unused().update(**DESTROYED)


async def remove_if_possible(file_id: str) -> None:
    """Takes away the parts and the row of a file, if it has been destroyed."""
    destroyed = File.objects.filter(pk=file_id, sealed_with="").unused()
    # Nobody can read it any more, and the job that removes expired files will try again.
    with contextlib.suppress(ApiError, DatabaseUnavailable):
        if await run_query(destroyed.exists):
            store = await check_storage()
            await storage.run(store.remove_folder, file_id)
            await run_query(destroyed.delete)


async def check_storage() -> storage.Store:
    """Raises unless this replica can reach the files."""
    await keys.load()
    store = await storage.run(storage.current)
    await sharing.check(store)
    return store


@contextlib.asynccontextmanager
async def writing(owner: Owner, purpose: File.Purpose, expected_bytes: int = 0) -> AsyncIterator[Draft]:
    """Whatever has not been published when the block ends is removed."""
    await keys.load()
    draft = Draft(owner, purpose, await storage.run(storage.current))
    renewals = asyncio.create_task(draft.keep_alive())
    try:
        await draft.begin(expected_bytes)
        yield draft
    finally:
        renewals.cancel()
        await draft.wait_for_storage()
        unpublished = File.objects.filter(pk=draft.file.pk, is_draft=True)
        with contextlib.suppress(DatabaseUnavailable):
            if await run_query(destroy, unpublished):
                await remove_if_possible(draft.file.pk)


async def read(file: File) -> AsyncGenerator[bytes]:
    """A part at a time. The last comes only once the whole has been verified."""
    await keys.load()
    store, opener = await storage.run(storage.current), keys.Opener(file.own_key, "content")

    def open_part(number: int) -> bytes | None:
        sealed = store.get(storage.part_name(file.id, number))
        with contextlib.suppress(ApiError):
            return None if sealed is None else opener.add(sealed, is_last=number == file.parts - 1)
        return None

    for number in range(file.parts):
        if (piece := await storage.run(open_part, number)) is None:
            await sharing.check(store)
            logger.error("part %d of %s is damaged, or missing from %s", number, file.id, store.place)
            raise keys.damaged()
        yield piece
