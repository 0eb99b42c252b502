"""A file while it is being written. Nobody sees it until it is published."""

import asyncio
import contextlib
from datetime import timedelta

from django.db import transaction
from django.utils import timezone

from llmflow.core import config
from llmflow.core.db.queries import DatabaseUnavailable, run_query
from proxy.batches import keys, quota, sharing, storage
from proxy.batches.models import File, Owner
from proxy.errors import ApiError, unavailable

PART_BYTES = 1 << 20
# A draft whose process has died keeps its room for this long.
LEASE = timedelta(minutes=2)
RENEWAL_SECONDS = 20


class Draft:
    def __init__(self, owner: Owner, purpose: File.Purpose, store: storage.Store) -> None:
        self.file = File(**owner.fields(), purpose=purpose, expires_at=timezone.now() + LEASE)
        self.size = 0
        self._store, self._sealer = store, keys.Sealer(self.file.own_key, "content")
        self._unstored = bytearray()
        self._storing: asyncio.Future[None] | None = None

    async def begin(self, expected_bytes: int) -> None:
        mark = await sharing.check(self._store)
        await run_query(self._create, mark, expected_bytes, await storage.run(self._store.room))

    async def write(self, piece: bytes) -> None:
        self.size += len(piece)
        for start in range(0, len(piece), PART_BYTES):
            self._unstored += piece[start : start + PART_BYTES]
            if len(self._unstored) >= PART_BYTES:
                await self._store_part(is_last=False)

    async def close(self) -> None:
        await self._store_part(is_last=True)

    def publish(self, filename: str, seconds: float | None = None) -> File:
        """After `close`. It is one query, so it can be part of a transaction."""
        file, retention = self.file, config.current().batches.retention
        file.created_at = timezone.now()
        file.expires_at = file.created_at + timedelta(seconds=min(seconds or retention, retention))
        file.sealed_name, file.bytes, file.is_draft = file.seal(filename.encode(), "name"), self.size, False
        changed = ("created_at", "expires_at", "sealed_name", "bytes", "is_draft", "parts")
        self._update(**{name: getattr(file, name) for name in changed})
        return file

    async def keep_alive(self) -> None:
        while True:
            await asyncio.sleep(RENEWAL_SECONDS)
            # A draft that has lapsed fails when it is published.
            with contextlib.suppress(ApiError, DatabaseUnavailable):
                await run_query(lambda: self._update(expires_at=timezone.now() + LEASE))

    async def wait_for_storage(self) -> None:
        """A thread cannot be cancelled, and its part must not appear after the others have been removed."""
        if self._storing:
            await asyncio.gather(self._storing, return_exceptions=True)

    @property
    def _is_upload(self) -> bool:
        return self.file.purpose == File.Purpose.INPUT

    def _create(self, mark: str, expected_bytes: int, room: float) -> None:
        with transaction.atomic():
            if sharing.lock_mark().name != mark:
                raise sharing.not_shared()
            if self._is_upload:
                quota.require_room(self.file.team_id, expected_bytes, more_files=1)
                quota.require_disk(room, expected_bytes)
            self.file.bytes = expected_bytes
            self.file.save(force_insert=True)

    def _reserve_more(self) -> None:
        with transaction.atomic():
            sharing.lock_mark()
            quota.require_room(self.file.team_id, self.size - self.file.bytes)
            self._update(bytes=self.size)
        self.file.bytes = self.size

    def _update(self, **values: object) -> None:
        if not File.objects.being_written().filter(pk=self.file.pk).update(**values):
            raise unavailable("storage_unavailable", "Storing the file was interrupted.")

    async def _store_part(self, *, is_last: bool) -> None:
        if self._is_upload and self.size > self.file.bytes:
            await run_query(self._reserve_more)
        self._storing = asyncio.ensure_future(storage.run(self._seal_and_put, is_last))
        await asyncio.shield(self._storing)

    def _seal_and_put(self, is_last: bool) -> None:
        sealed = self._sealer.add(self._unstored, is_last=is_last)
        self._unstored = bytearray()
        if len(sealed) > self._store.room():
            raise storage.full()
        self._store.put(storage.part_name(self.file.id, self.file.parts), sealed)
        self.file.parts += 1
