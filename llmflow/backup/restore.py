"""Puts a backup in the place of a stopped installation's database."""

from collections.abc import Callable
from pathlib import Path
from zipfile import ZipFile

from django.conf import settings
from django.core.management import call_command
from django.db import DatabaseError, OperationalError, connection

from accounts import audit
from accounts.actor import Actor
from accounts.models import AuditHead
from llmflow.backup import postgres, sqlite, stored_files
from llmflow.backup.archive import Manifest, Refused, extract, reading
from llmflow.backup.withdrawals import Withdrawals
from llmflow.core import config, files, secret_key
from llmflow.core.config.secret_references import FileReference
from llmflow.core.data_dir import SECRET_KEY, SPOOL, has_running_gateway
from llmflow.core.db.migrations import migration_lock
from llmflow.core.secret_key import SecretKey, WrongKey
from proxy.redis import client as redis_client

# These have rows in a database that was only migrated.
BOOKKEEPING = {"django_migrations", "django_content_type", "auth_permission", AuditHead._meta.db_table}
STORE_KINDS = {"sqlite": "sqlite", "postgresql": "postgres"}


def restore_backup(path: Path, *, overwrite: bool, exact: bool, tell: Callable[[str], None]) -> AuditHead:
    """All or nothing. `exact` leaves out the migrations, and the access that was withdrawn since."""
    database = sqlite if connection.vendor == "sqlite" else postgres
    with reading(path) as (archive, manifest), migration_lock():
        _check_fits(archive, manifest)
        if has_running_gateway(settings.DATA_DIR):
            raise Refused(f"{settings.DATA_DIR} is in use; stop the gateway")
        database.require_unused()
        withdrawals = _examine_old_database(manifest, overwrite)
        present, key = secret_key.current(), archive.read(SECRET_KEY).decode().strip()
        later_key = _key_that_replaced(key) if withdrawals and not exact else None
        _check_key_has_a_place(present, later_key or key)
        secret_key.use(key)
        stored_files.put_back(archive)
        with database.replacing(archive, manifest):
            head = audit.verify(manifest.head)
            if not exact:
                _bring_up_to_date(manifest, withdrawals, later_key)
                head = AuditHead.objects.get()
            _forget_spend_in_redis()
            _put_key(present, later_key or key, tell)
        _put_spool(archive)
    tell(f"Restored the backup of {manifest.taken_at}.")
    if later_key:
        tell("Its secret key had been replaced, so a new chain begins under the present one.")
    if exact or not withdrawals:
        tell("Any key, token or role that was withdrawn since then works again. Withdraw it once more.")
    return head


def _check_fits(archive: ZipFile, manifest: Manifest) -> None:
    if manifest.vendor != connection.vendor:
        raise Refused(f'this backup needs store {{ kind = "{STORE_KINDS[manifest.vendor]}" }}')
    manifest.check_version()
    if damaged := archive.testzip():
        raise Refused(f"{archive.filename} is damaged, in {damaged}")


def _check_key_has_a_place(present: SecretKey, key: str) -> None:
    """What secret_key_file names is the operator's, and other replicas may read it."""
    if config.current().secret_key_file and present.value not in (key, None):
        raise Refused(
            f"{present.location} is not the backup's secret key; "
            f"put there what `unzip -p BACKUP {SECRET_KEY}` prints"
        )


def _examine_old_database(manifest: Manifest, overwrite: bool) -> Withdrawals | None:
    """Returns the access that it had withdrawn, if it is a later state of the backup and can be read."""
    try:
        if not _holds_data():
            return None
        withdrawals = Withdrawals() if manifest.head.number and audit.reaches(manifest.head) else None
    except OperationalError:
        raise
    except DatabaseError:
        withdrawals = None
    if not overwrite:
        raise Refused("the database holds data; to replace it, add --overwrite")
    return withdrawals


def _key_that_replaced(key: str) -> str | None:
    """The old database's key, if it has gone on under another. The backup's may have leaked."""
    try:
        audit.check_key()
    except WrongKey:
        return None
    present = secret_key.current().value
    return None if present == key else present


def _holds_data() -> bool:
    with connection.cursor() as cursor:
        for table in set(connection.introspection.table_names(cursor)) - BOOKKEEPING:
            cursor.execute(f"SELECT 1 FROM {connection.ops.quote_name(table)} LIMIT 1")
            if cursor.fetchone():
                return True
    return False


def _bring_up_to_date(manifest: Manifest, withdrawals: Withdrawals | None, later_key: str | None) -> None:
    call_command("migrate", verbosity=0, skip_checks=True)
    actor = Actor.operator()
    if later_key:
        secret_key.use(later_key)
        audit.begin_new_chain(actor)
    after = {"taken_at": manifest.taken_at, "head": manifest.audit_head}
    audit.record(actor, "backup.restored", "database", after=after)
    if withdrawals:
        withdrawals.repeat(actor)


def _forget_spend_in_redis() -> None:
    """Replicas only ever raise these counts to the ledger's, so later spend would stay on the budgets."""
    if not (active := config.current()).redis:
        return
    try:
        with redis_client.blocking_client(active) as client:
            for name in client.scan_iter("llmflow:4:spent:*", count=1000):
                client.delete(name)
    except redis_client.FAILURES as error:
        raise Refused(f"cannot clear the spend in Redis: {redis_client.describe(error)}") from None


def _put_key(present: SecretKey, key: str, tell: Callable[[str], None]) -> None:
    if present.value == key:
        return
    assert isinstance(present.location, FileReference)
    path = present.location.path
    if present.value:
        # It may be the only key to some other backup or database.
        kept = path.with_name(f"{path.name}.{secret_key.fingerprint(present.value)[:8]}")
        _write(kept, present.value)
        tell(f"The secret key that was here is now {kept}.")
    _write(path, key)


def _write(path: Path, key: str) -> None:
    with files.draft_folder(path) as scratch:
        (scratch / SECRET_KEY).write_text(key + "\n", "utf-8")
        files.move_into_place(scratch / SECRET_KEY, path)


def _put_spool(archive: ZipFile) -> None:
    """A file that is here already has all that the backup's copy has. Each record is stored only once."""
    spool = settings.DATA_DIR / SPOOL
    spool.mkdir(mode=0o700, exist_ok=True)
    with files.draft_folder(spool) as scratch:
        for member in map(Path, archive.namelist()):
            if member.parent == Path(SPOOL) and not (spool / member.name).exists():
                extract(archive, str(member), scratch / member.name)
                files.move_into_place(scratch / member.name, spool / member.name)
