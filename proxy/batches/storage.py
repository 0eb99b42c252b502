"""Where the files' sealed parts are kept: a folder or an S3 bucket. Every call here blocks.

A file is stored as numbered parts, since Django's storages hold a whole object in memory or on disk.
"""

import asyncio
import contextlib
import io
import logging
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from django.conf import settings
from django.core.files.storage import FileSystemStorage, Storage

from llmflow.core import config, data_dir, files
from llmflow.core.config import Config
from llmflow.core.config.schema.batches import S3
from llmflow.core.config.secrets import SecretError, read_token
from llmflow.core.db.faults import NO_ROOM
from proxy.errors import ApiError, unavailable

logger = logging.getLogger(__name__)

T = TypeVar("T")

THREADS = 8
# Files leave this much of a disk free for the spool and the database, or a tenth of a small disk.
KEPT_FREE_BYTES = 2 << 30
S3_CONNECT_SECONDS, S3_READ_SECONDS, S3_ATTEMPTS = 5, 20, 2

_threads = ThreadPoolExecutor(THREADS, thread_name_prefix="files")


class StorageFailed(Exception):
    """Its text is for the operator."""


class Store:
    def __init__(self, storage: Storage, place: str, failures: tuple[type[Exception], ...]) -> None:
        self._storage, self.place, self._failures = storage, place, failures

    def put(self, name: str, content: bytes) -> None:
        # S3's library keeps the file in a cycle. Closing it frees the content before the next collection.
        with self._explaining(), io.BytesIO(content) as file:
            self._storage.save(name, file)

    def get(self, name: str) -> bytes | None:
        with self._explaining(), contextlib.suppress(FileNotFoundError), self._storage.open(name) as stored:
            content: bytes = stored.read()
            return content
        return None

    def listing(self, folder: str = "") -> tuple[list[str], list[str]]:
        """The folders in it, and the other names."""
        with self._explaining(), contextlib.suppress(FileNotFoundError):
            return self._storage.listdir(folder)
        return [], []

    def written_at(self, name: str) -> datetime:
        with self._explaining():
            return self._storage.get_modified_time(name)

    def remove(self, name: str) -> None:
        with self._explaining():
            self._storage.delete(name)

    def remove_folder(self, folder: str) -> None:
        for name in self.listing(folder)[1]:
            self.remove(f"{folder}/{name}")
        self.remove(folder)

    def room(self) -> float:
        """The bytes that files may still take."""
        return float("inf")

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except self._failures as error:
            raise StorageFailed(f"{self.place}: {getattr(error, 'strerror', None) or error}") from error


class FolderStore(Store):
    def __init__(self, folder: Path) -> None:
        storage = FileSystemStorage(
            folder, file_permissions_mode=0o600, directory_permissions_mode=0o700, allow_overwrite=True
        )
        super().__init__(storage, str(folder), (OSError,))
        self.folder = folder

    def put(self, name: str, content: bytes) -> None:
        with self._explaining():
            path = self.folder / name
            # Django would make the folders under a changed umask, which all threads share.
            for folder in (self.folder, path.parent):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            super().put(name, content)
            for written in {path, path.parent, self.folder}:
                files.sync(written)

    def room(self) -> float:
        with self._explaining():
            disk = shutil.disk_usage(self.folder)
        return disk.free - min(KEPT_FREE_BYTES, disk.total // 10)


def _s3_store(s3: S3, active: Config) -> Store:
    try:
        from boto3.exceptions import Boto3Error
        from boto3.s3.transfer import TransferConfig
        from botocore.config import Config as ClientConfig
        from botocore.exceptions import BotoCoreError, ClientError
        from storages.backends.s3 import S3Storage

        secret = read_token(s3.secret_access_key_file, active)
    except ImportError:
        raise StorageFailed("batches.s3 needs the extra `s3`: pip install 'llmflow[s3]'") from None
    except SecretError as error:
        raise StorageFailed(str(error)) from None

    class SharedS3Storage(S3Storage):
        """Each thread would otherwise load a session of its own, of many megabytes."""

        connection = cached_property(S3Storage.connection.fget)

    storage = SharedS3Storage(
        bucket_name=s3.bucket,
        location=s3.prefix.rstrip("/"),
        endpoint_url=s3.endpoint_url,
        region_name=s3.region,
        access_key=s3.access_key_id,
        secret_key=secret,
        verify=str(s3.ca_file) if s3.ca_file else None,
        transfer_config=TransferConfig(use_threads=False),
        client_config=ClientConfig(
            s3={"addressing_style": "path" if s3.endpoint_url else "auto"},
            connect_timeout=S3_CONNECT_SECONDS,
            read_timeout=S3_READ_SECONDS,
            retries={"total_max_attempts": S3_ATTEMPTS},
            proxies={},
            # Not every S3 server knows the newer checksums, and the encryption notices damage anyway.
            request_checksum_calculation="when_required",
        ),
    )
    # This loads the library's description of S3, which takes a moment and calls nobody.
    _ = storage.bucket
    return Store(storage, f"s3://{s3.bucket}/{s3.prefix}", (OSError, Boto3Error, BotoCoreError, ClientError))


_opened: tuple[Config, Store] | None = None
_opening = threading.Lock()


def current() -> Store:
    global _opened
    active = config.current()
    with _opening:
        if not (_opened and _opened[0] is active):
            _opened = active, store_for(active, settings.DATA_DIR)
        return _opened[1]


async def open_early() -> None:
    """Loading S3's library would hold streams up. If it fails, the log says why, and only files suffer."""
    if config.current().batches.s3:
        with contextlib.suppress(ApiError):
            await run(current)


def store_for(active: Config, data_folder: Path) -> Store:
    if s3 := active.batches.s3:
        return _s3_store(s3, active)
    return FolderStore(active.batches.folder or data_folder / data_dir.FILES)


def part_name(file_id: str, number: int) -> str:
    return f"{file_id}/{number:06}"


async def run(work: Callable[..., T], *args: Any) -> T:
    """Calls `work` on a thread. A failure's cause goes to the log, since it names the operator's machines."""
    try:
        return await asyncio.get_running_loop().run_in_executor(_threads, work, *args)
    except StorageFailed as error:
        logger.error("cannot use the storage of files: %s", error)
        if getattr(error.__cause__, "errno", None) in NO_ROOM:
            raise full() from None
        raise unavailable("storage_unavailable", "The gateway cannot reach its stored files.") from None


def full() -> ApiError:
    message = "The gateway's disk has no room for this file. Delete older files, or tell its operator."
    return ApiError(507, "storage_full", message, should_retry=False)
