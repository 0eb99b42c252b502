"""Checks where the files of batches are kept, and that their keys are at hand."""

import os
import secrets
from collections import Counter
from collections.abc import Iterator

from django.core.exceptions import ImproperlyConfigured
from django.db import Error

from llmflow.core import secret_key
from llmflow.core.config import Config
from llmflow.core.config.secrets import SecretError
from llmflow.core.db import settings as db_settings
from llmflow.core.db.connections import is_yet_to_be_created, using_database
from llmflow.core.db.migrations import missing_migrations
from llmflow.doctor.findings import Finding, Verdict
from proxy.batches import keys, sharing, storage
from proxy.batches.upkeep import sealed_tables
from proxy.errors import ApiError

SUBJECT = "files"


def check_stored_files(config: Config) -> Iterator[Finding]:
    if not config.batches.enabled or config.store.kind == "memory":
        return
    try:
        store = storage.store_for(config, config.data_dir)
        yield _try_storage(store, config)
        yield from _compare_with_database(store, config)
    except storage.StorageFailed as error:
        setting = "batches.s3" if config.batches.s3 else "batches.folder, or the folder's owner"
        yield Finding(Verdict.FAILED, SUBJECT, f"{error}; check {setting}")
    except (Error, SecretError, ImproperlyConfigured, ApiError, OSError):
        # The checks of the database and of the secrets have said why.
        yield Finding(Verdict.UNCHECKED, SUBJECT, "the stored ones; mend what failed above")


def _try_storage(store: storage.Store, config: Config) -> Finding:
    if isinstance(store, storage.FolderStore) and not os.path.lexists(store.folder):
        if not os.access(next(filter(os.path.lexists, store.folder.parents)), os.W_OK):
            raise storage.StorageFailed(f"cannot create {store.place}")
        return Finding(Verdict.OK, SUBJECT, f"the first upload will create {store.place}")
    name, content = f"doctor-{secrets.token_hex(8)}", secrets.token_bytes(16)
    store.put(name, content)
    try:
        if store.get(name) != content or name not in store.listing()[1]:
            raise storage.StorageFailed(f"{store.place} does not give back what was written")
    finally:
        store.remove(name)
    if store.room() < config.batches.max_file_bytes:
        return Finding(
            Verdict.WARNING, SUBJECT, f"{store.place} has no room for a large one; make room there"
        )
    return Finding(Verdict.OK, SUBJECT, f"{store.place} can be written, read and listed")


def _compare_with_database(store: storage.Store, config: Config) -> Iterator[Finding]:
    settings = db_settings.database(config, config.data_dir)
    if is_yet_to_be_created(settings):
        return
    with using_database(settings):
        if missing_migrations():
            return
        advice = sharing.misplaced(store, config)
        sealed_with = Counter(
            fingerprint
            for table in sealed_tables()
            for fingerprint in table._base_manager.exclude(sealed_with="").values_list(
                "sealed_with", flat=True
            )
        )
    if advice:
        yield Finding(Verdict.FAILED, SUBJECT, advice)
    elif config.redis and not (config.batches.folder or config.batches.s3):
        message = "only this machine's workers share them; with several machines, set batches.folder or .s3"
        yield Finding(Verdict.UNCHECKED, SUBJECT, message)
    if sealed_with:
        yield _try_keys(sealed_with, config)


def _try_keys(sealed_with: Counter[str], config: Config) -> Finding:
    ring = keys.read_ring(config, secret_key.read(config, config.data_dir).value)
    if lost := sum(count for name, count in sealed_with.items() if name not in ring.by_fingerprint):
        fix = "name it as batches.previous_encryption_key_file"
        return Finding(
            Verdict.FAILED, SUBJECT, f"{lost} files and batches were sealed with another key; {fix}"
        )
    if waiting := sealed_with.total() - sealed_with[ring.newest]:
        fix = "reload the gateway, and keep the previous key for now"
        return Finding(Verdict.WARNING, SUBJECT, f"{waiting} files and batches wait for the new key; {fix}")
    return Finding(Verdict.OK, SUBJECT, "all are sealed with the present key")
