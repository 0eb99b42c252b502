"""Makes sure that all replicas use one storage: it has to hold the mark that the database names."""

import logging
import re
import secrets

from django.db import transaction

from llmflow.core import config
from llmflow.core.config import Config
from llmflow.core.db.queries import run_query
from proxy.batches import storage
from proxy.batches.models import File, StorageMark
from proxy.errors import ApiError, unavailable

logger = logging.getLogger(__name__)

MARK = re.compile(r"mark-[0-9a-f]{16}")


def marked_name() -> str:
    return StorageMark.objects.values_list("name", flat=True).first() or ""


def lock_mark() -> StorageMark:
    """In a transaction. It keeps out everyone else who would reserve room, or change the storage."""
    return StorageMark.objects.select_for_update().get_or_create(pk=1)[0]


async def check(store: storage.Store) -> str:
    """Returns the mark. While there are no files, any storage can become the one."""
    if name := await run_query(marked_name):
        if (await storage.run(store.get, name)) is not None:
            return name
        if await run_query(_files_may_be_elsewhere, config.current()):
            logger.error("%s", advice(store, name))
            raise not_shared()
    new_name = f"mark-{secrets.token_hex(8)}"
    await storage.run(store.put, new_name, b"")
    if await run_query(_replace_mark, name, new_name):
        return new_name
    await storage.run(store.remove, new_name)
    return await check(store)


def _files_may_be_elsewhere(active: Config) -> bool:
    """Those that are missing from a lone gateway's `data_dir` are lost, and refusing new ones saves none."""
    return bool(active.redis or active.batches.folder or active.batches.s3) and File.objects.exists()


def _replace_mark(old_name: str, new_name: str) -> bool:
    with transaction.atomic():
        mark = lock_mark()
        if mark.name != old_name or (old_name and _files_may_be_elsewhere(config.current())):
            return False
        mark.name = new_name
        mark.save()
    return True


def misplaced(store: storage.Store, active: Config) -> str | None:
    """For a command. Says what to do if there are files, and they are not in this storage."""
    if _files_may_be_elsewhere(active) and store.get(name := marked_name()) is None:
        return advice(store, name)
    return None


def advice(store: storage.Store, name: str) -> str:
    return (
        f"{store.place} is not where the stored files are. Give every replica the same batches.folder or "
        f"batches.s3, and copy the files there. If they are lost, put an empty file named {name} there"
    )


def not_shared() -> ApiError:
    reason = (
        "This replica of the gateway cannot see the stored files. "
        "Its operator has to give all replicas the same batches.folder or batches.s3."
    )
    return unavailable("storage_not_shared", reason)
