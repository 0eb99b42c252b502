"""The jobs that remove files whose time is over, and that bring stored keys under a new one."""

from datetime import timedelta

from django.apps import apps
from django.db import transaction
from django.utils import timezone

from llmflow.core import config
from llmflow.core.db.queries import run_query
from llmflow.core.jobs import Job
from proxy.batches import files, keys, storage
from proxy.batches.models import File, Owned

INTERVAL_SECONDS, STRAYS_SECONDS = 60, 3600
ROWS_AT_ONCE = 100


def jobs() -> list[Job]:
    settings = config.current().batches
    is_rekeyed = bool(settings.encryption_key_file or settings.previous_encryption_key_file)
    return [
        # On every replica, since the leader may be one that lacks the storage.
        Job("remove-files", remove_expired, INTERVAL_SECONDS),
        Job("remove-stray-files", remove_strays, STRAYS_SECONDS, on_one_replica=True),
        Job("reseal-file-keys", reseal_keys, INTERVAL_SECONDS, at_start=is_rekeyed, on_one_replica=True),
    ]


async def remove_expired() -> None:
    """With them go deleted files, those of erased people, and the drafts of processes that died."""
    for file_id in await run_query(_destroy_expired):
        await files.remove_if_possible(file_id)


def _destroy_expired() -> list[str]:
    expired = File.objects.filter(expires_at__lte=timezone.now())
    if ids := list(expired.unused().values_list("pk", flat=True)):
        files.destroy(expired.undestroyed())
    return ids


async def remove_strays() -> None:
    """Restoring a backup leaves parts that have no row.

    They stay until they would have expired, in case it is the database that is the wrong one.
    """
    store = await storage.run(storage.current)
    stored = {name for name in (await storage.run(store.listing))[0] if files.ID.fullmatch(name)}
    known = await run_query(lambda: set(File.objects.values_list("pk", flat=True)))
    for file_id in stored - known:
        await storage.run(_remove_if_old, store, file_id)


def _remove_if_old(store: storage.Store, file_id: str) -> None:
    oldest_kept = timezone.now() - timedelta(seconds=config.current().batches.retention)
    if all(store.written_at(f"{file_id}/{name}") < oldest_kept for name in store.listing(file_id)[1][:1]):
        store.remove_folder(file_id)


def sealed_tables() -> list[type[Owned]]:
    return [table for table in apps.get_models() if issubclass(table, Owned)]


async def reseal_keys() -> None:
    await keys.load()
    for table in sealed_tables():
        while await run_query(_reseal_some, table):
            pass


def _reseal_some(table: type[Owned]) -> bool:
    ring = keys.ring()
    older = table._base_manager.filter(sealed_with__in=ring.by_fingerprint.keys() - {ring.newest})
    if rows := list(older[:ROWS_AT_ONCE]):
        with transaction.atomic():
            for row in rows:
                row.seal_key(row.own_key)
                # A row that was destroyed meanwhile must not get its key back.
                older.filter(pk=row.pk).update(sealed_key=row.sealed_key, sealed_with=row.sealed_with)
    return bool(rows)
