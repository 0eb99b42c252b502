"""What the readers of all sources share."""

from pathlib import Path

MAX_FILE_BYTES = 32 << 20


class ImportFailed(Exception):
    """Its text is one line for the operator."""


def read_text(path: Path) -> str:
    """A byte that is not UTF-8 is harmless in a comment. `check_decoded` refuses it where it matters."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ImportFailed(f"cannot read {path}: {error.strerror}") from None
    if len(text) > MAX_FILE_BYTES:
        raise ImportFailed(f"{path} is larger than {MAX_FILE_BYTES >> 20} MB")
    if "\0" in text:
        raise ImportFailed(f"{path} is not UTF-8 text; save it as UTF-8")
    return text


def check_decoded(name: str, where: str) -> str:
    if "\N{REPLACEMENT CHARACTER}" in name:
        raise ImportFailed(f"{where} has a name that is not UTF-8; save the file as UTF-8")
    return name
