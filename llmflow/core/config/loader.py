"""From a file's bytes to a `Config`."""

import codecs
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path

from llmflow.core.config.problems import ConfigError, Position, Problem, ProblemError
from llmflow.core.config.schema import Config
from llmflow.core.config.sections import Decoder
from llmflow.core.config.syntax import read_blocks

MAX_FILE_BYTES = 1024 * 1024

Check = Callable[[Config], Iterable[Problem]]


def load(path: Path, *checks: Check) -> Config:
    """Raises `ConfigError` with every problem in the file, and any that `checks` find."""
    try:
        return loads(_decode(_read(path)), path, *checks)
    except ProblemError as error:
        raise ConfigError(path, [error.problem]) from None


def loads(text: str, path: Path = Path("gateway.hcl"), *checks: Check) -> Config:
    problems: list[Problem] = []
    # HCL takes an accent to be the same whether it is part of its letter or follows it.
    text = unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n")
    try:
        parsed = read_blocks(text, problems)
    except ProblemError as error:
        raise ConfigError(path, [error.problem]) from None
    if not (parsed.attributes or parsed.blocks):
        message = "the file is empty, or holds only comments; delete it, and write one with `init`"
        raise ConfigError(path, [Problem(Position(), message)])
    config = Decoder(path.absolute().parent, problems).decode(Config, parsed, path=path)
    for check in checks:
        problems.extend(check(config))
    if problems:
        raise ConfigError(path, problems)
    return config


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise ProblemError(
            Position(), "no such file; name one with -c FILE, or write one with `init`"
        ) from None
    except OSError as error:
        raise ProblemError(Position(), f"cannot read the file: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise ProblemError(Position(), f"the file is larger than {MAX_FILE_BYTES} bytes")
    return content


def _decode(content: bytes) -> str:
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        lines = content[: error.start].split(b"\n")
        raise ProblemError(
            Position(len(lines), len(lines[-1]) + 1), "not UTF-8; save the file as UTF-8"
        ) from None
