"""Encryption. Each file and batch has a random key, which is stored sealed with the installation's.

So deleting a row makes its content unreadable at once, and a new installation's key rewrites no content.
The construction is the `cryptography` package's Cobblestone, which notices any change, cut or reordering.
"""

import asyncio
from typing import NamedTuple

from cryptography.cobblestone import Cobblestone256Decryptor, Cobblestone256Encryptor
from cryptography.exceptions import InvalidTag
from django.utils.crypto import salted_hmac

from llmflow.core import config, secret_key
from llmflow.core.config import Config
from llmflow.core.config.secrets import SecretError, read_secret
from proxy.errors import ApiError, unavailable

# The first byte of all that is sealed.
FORMAT = b"\x01"


class KeyRing(NamedTuple):
    # The fingerprint of the key that seals.
    newest: str
    by_fingerprint: dict[str, bytes]

    def key(self, fingerprint: str) -> bytes:
        if fingerprint not in self.by_fingerprint:
            raise _key_missing()
        return self.by_fingerprint[fingerprint]


_loaded: tuple[Config, KeyRing] | None = None


def ring() -> KeyRing:
    """Reads the secrets once for each configuration. Async code calls `load` first."""
    global _loaded
    active = config.current()
    if not (_loaded and _loaded[0] is active):
        _loaded = active, read_ring(active, secret_key.current().value)
    return _loaded[1]


async def load() -> None:
    if not (_loaded and _loaded[0] is config.current()):
        await asyncio.to_thread(ring)


def read_ring(active: Config, installations: str | None) -> KeyRing:
    """`installations` is the secret key."""
    newest, previous = active.batches.encryption_key_file, active.batches.previous_encryption_key_file
    try:
        secrets = [
            read_secret(newest, active) if newest else installations,
            read_secret(previous, active) if previous else None,
            installations,
        ]
    except SecretError as error:
        raise _key_missing() from error
    if not secrets[0]:
        raise _key_missing()
    keys = {_derive("fingerprint", secret).hex()[:16]: _derive("key", secret) for secret in secrets if secret}
    return KeyRing(next(iter(keys)), keys)


def _derive(purpose: str, secret: str) -> bytes:
    return salted_hmac(f"llmflow.batches.{purpose}", "", secret, algorithm="sha256").digest()


def new_key() -> bytes:
    return Cobblestone256Encryptor.generate_key()


class Sealer:
    """Seals a stream. It opens only with the same key and `context`, which says what it is."""

    def __init__(self, key: bytes, context: str) -> None:
        self._encryptor, self._head = Cobblestone256Encryptor(key, FORMAT + context.encode()), FORMAT

    def add(self, piece: bytes | bytearray, *, is_last: bool) -> bytes:
        head, self._head = self._head, b""
        return b"".join([head, self._encryptor.update(piece), self._encryptor.finalize() if is_last else b""])


class Opener:
    """Gives out only what it has verified."""

    def __init__(self, key: bytes, context: str) -> None:
        self._decryptor, self._head = Cobblestone256Decryptor(key, FORMAT + context.encode()), FORMAT

    def add(self, piece: bytes, *, is_last: bool) -> bytes:
        head, self._head = self._head, b""
        if not piece.startswith(head):
            raise damaged()
        try:
            opened = self._decryptor.update(memoryview(piece)[len(head) :])
            return opened + self._decryptor.finalize() if is_last else opened
        except InvalidTag:
            raise damaged() from None


def seal(key: bytes, value: bytes, context: str) -> bytes:
    return Sealer(key, context).add(value, is_last=True)


def open_sealed(key: bytes, sealed: bytes | memoryview, context: str) -> bytes:
    return Opener(key, context).add(bytes(sealed), is_last=True)


def damaged() -> ApiError:
    message = "The stored file is damaged or missing. Upload it again, or ask the operator for a backup."
    return ApiError(500, "file_damaged", message, should_retry=False)


def _key_missing() -> ApiError:
    reason = "The gateway lacks the key of its stored files. Its operator can run `llmflow doctor`."
    return unavailable("file_key_missing", reason)
