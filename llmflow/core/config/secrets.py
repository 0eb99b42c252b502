"""Reads the secrets that a configuration refers to, and writes new ones."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from prometheus_client import Counter

from llmflow.core import files
from llmflow.core.config import vault
from llmflow.core.config.schema import Config
from llmflow.core.config.schema.dependencies import Vault
from llmflow.core.config.secret_references import FileReference, SecretReference, VaultReference
from llmflow.core.config.vault_cache import VaultCache

MAX_SECRET_BYTES = 64 * 1024

vault_cache = VaultCache()
_vault_failures = Counter("llmflow_vault_failures", "Reads and writes of secrets that failed")


class SecretError(Exception):
    """A secret that cannot be read. The message names the reference, never the content."""


def read_secret(reference: SecretReference, config: Config) -> str:
    """A secret that is text: a token, a password or a URL."""
    try:
        secret = read_secret_bytes(reference, config).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise SecretError(f"{reference} is not UTF-8 text") from None
    if not secret or not secret.isprintable():
        raise SecretError(f"{reference} must hold one line of text")
    return secret


def read_token(reference: SecretReference, config: Config) -> str:
    """A secret that travels in an HTTP header."""
    if not (token := read_secret(reference, config)).isascii():
        raise SecretError(f"{reference} is not ASCII, so no HTTP header can carry it")
    return token


def read_secret_bytes(reference: SecretReference, config: Config) -> bytes:
    """A secret that may be binary, without the white space that editors put around it."""
    content = (
        _read_file(reference) if isinstance(reference, FileReference) else _read_vault(reference, config)
    )
    if len(content) > MAX_SECRET_BYTES:
        raise SecretError(f"{reference} is larger than {MAX_SECRET_BYTES} bytes")
    if not content.strip():
        raise SecretError(f"{reference} is empty")
    return content.strip()


def write_secret(reference: VaultReference, secret: str, config: Config) -> None:
    """Waits for Vault, so call it from a worker thread."""
    settings = _vault_of(reference, config)
    try:
        vault.write_field(settings, _vault_token(settings, config), reference, secret)
    except vault.VaultError as error:
        _vault_failures.inc()
        raise SecretError(f"cannot write {reference}: {error}") from None


def _read_file(reference: FileReference) -> bytes:
    try:
        with reference.path.open("rb") as file:
            return file.read(MAX_SECRET_BYTES + 1)
    except OSError as error:
        raise SecretError(f"cannot read {reference}: {error.strerror}") from None


def _read_vault(reference: VaultReference, config: Config) -> bytes:
    settings = _vault_of(reference, config)

    @_vault_failures.count_exceptions()
    def fetch() -> str:
        return vault.read_field(settings, _vault_token(settings, config), reference)

    name = (settings.address, settings.namespace, settings.token_file, reference)
    try:
        return vault_cache.get(name, fetch, settings.cache_ttl).encode()
    except vault.VaultError as error:
        raise SecretError(f"cannot read {reference}: {error}") from None


def _vault_of(reference: VaultReference, config: Config) -> Vault:
    if not config.vault:
        raise SecretError(f"{reference} needs a vault block")
    # The file's checks go on after a problem, which leaves that attribute empty.
    if not (config.vault.address and config.vault.token_file):
        raise SecretError(f"{reference} was not tried, as the vault block is wrong")
    return config.vault


def _vault_token(settings: Vault, config: Config) -> str:
    """The token is read for each call, since a Vault agent may replace it in the file."""
    try:
        return read_token(settings.token_file, config)
    except SecretError as error:
        raise vault.VaultError(str(error)) from None


def create_secret_file(path: Path) -> None:
    """Writes a new random secret with mode 0600, unless the file exists."""
    if path.exists():
        return
    # Linking a finished file into place means that processes starting together agree on one secret.
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        draft.write(secrets.token_urlsafe(48) + "\n")
        draft.flush()
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
    files.sync(path.parent)
