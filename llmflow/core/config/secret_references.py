"""Where a secret is kept. The configuration never holds the secret itself."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from llmflow.core.config import values

# One part of a Vault path. A part made only of dots is refused, since ".." would leave the mount.
_SEGMENT = r"(?!\.+(?:[/#]|$))[A-Za-z0-9._-]+"
_VAULT_PATH = rf"(?P<mount>{_SEGMENT})/(?P<path>{_SEGMENT}(?:/{_SEGMENT})*)"
_VAULT = re.compile(
    rf"vault:{_VAULT_PATH}#(?P<field>[A-Za-z0-9._-]+)(?:\?version=(?P<version>[1-9][0-9]{{0,8}}))?"
)


@dataclass(frozen=True)
class FileReference:
    path: Path

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class VaultReference:
    mount: str
    path: str
    field: str
    version: int | None = None

    def __str__(self) -> str:
        version = f"?version={self.version}" if self.version else ""
        return f"vault:{self.mount}/{self.path}#{self.field}{version}"


SecretReference: TypeAlias = FileReference | VaultReference

vault_prefix = values.matching(
    rf"{_SEGMENT}(?:/{_SEGMENT})*", 'a mount and a path, like "secret/llmflow/keys"'
)


def vault_reference(value: object) -> VaultReference:
    if not (match := _VAULT.fullmatch(values.text(value))):
        raise ValueError("must be vault:<mount>/<path>#<field>, in letters, digits and . _ -")
    version = int(match["version"]) if match["version"] else None
    return VaultReference(match["mount"], match["path"], match["field"], version)


def file_reference(value: object) -> FileReference:
    if values.text(value).startswith("vault:"):
        raise ValueError("must name a file")
    # Taken for a path, an address would be quoted with its password when no such file is found.
    if re.search(r"://|password *=", path := values.text(value).removeprefix("file:")):
        raise ValueError("must name a file; put the address in one, so that its password stays out of this")
    return FileReference(values.path(path))


def secret(value: object) -> SecretReference:
    return vault_reference(value) if values.text(value).startswith("vault:") else file_reference(value)
