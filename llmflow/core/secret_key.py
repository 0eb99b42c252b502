"""The secret key, which signs the audit log and sessions. `accounts.audit` ties it to the database."""

import os
import secrets
from pathlib import Path
from typing import NamedTuple

from django.conf import settings
from django.utils.crypto import salted_hmac

from llmflow.core import config, data_dir
from llmflow.core.config import Config
from llmflow.core.config.secret_references import FileReference, SecretReference
from llmflow.core.config.secrets import SecretError, create_secret_file, read_secret

# Django's settings need a key before anyone can ask the database whether a new one may be made.
_STAND_IN = secrets.token_urlsafe(48)


class WrongKey(SecretError):
    """The database belongs to another key. The message says what to do."""


class SecretKey(NamedTuple):
    # None if its file does not exist.
    value: str | None
    location: SecretReference

    def refusal(self, problem: str) -> WrongKey:
        return WrongKey(
            f"{problem}, so nothing is written. Put the database's own key in {self.location}: a backup "
            "holds it as `secret.key`, and replicas share it through secret_key_file. If it is lost for "
            "good, `llmflow audit new-chain` keeps the data and begins a new chain"
        )


def read(active: Config, folder: Path) -> SecretKey:
    location = _location(active, folder)
    is_missing = isinstance(location, FileReference) and not os.path.lexists(location.path)
    return SecretKey(None if is_missing else read_secret(location, active), location)


def for_settings(active: Config, folder: Path) -> str:
    return read(active, folder).value or _STAND_IN


def current() -> SecretKey:
    """This process's key. While it has none, it looks for one that has been put in place since it started."""
    active = config.current()
    if settings.SECRET_KEY == _STAND_IN:
        settings.SECRET_KEY = for_settings(active, settings.DATA_DIR)
    value = None if settings.SECRET_KEY == _STAND_IN else settings.SECRET_KEY
    return SecretKey(value, _location(active, settings.DATA_DIR))


def current_or_new() -> str:
    """Call it only when nothing in the database depends on an earlier key."""
    if not (current().value or config.current().secret_key_file):
        create_secret_file(settings.DATA_DIR / data_dir.SECRET_KEY)
    key = current()
    if key.value is None:
        raise SecretError(f"cannot read {key.location}: there is no such file")
    return key.value


def use(key: str) -> None:
    """For a restore, which must read the backup under its own key, whichever is in place."""
    settings.SECRET_KEY = key


def fingerprint(key: str) -> str:
    return salted_hmac("llmflow.secret_key", "", key, algorithm="sha256").hexdigest()


def _location(active: Config, folder: Path) -> SecretReference:
    return active.secret_key_file or FileReference(folder / data_dir.SECRET_KEY)
