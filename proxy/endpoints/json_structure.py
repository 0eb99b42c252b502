"""Counts what JSON holds without parsing it."""

from collections.abc import Iterator

from proxy.errors import invalid

# The parsers keep the interpreter while they run, even on a thread. These bound that time, and their memory.
MAX_CONTAINERS = 50_000
MAX_STRINGS = 100_000
MAX_VALUES = 600_000
# Of the values, only token IDs are ever many. Floats take longer, and Python keeps the memory that they took.
MAX_FLOATS = 50_000
# A scan keeps the interpreter too, so it is given this much at a time.
PIECE = 64 << 10


def count_of(mark: bytes, text: bytes, at_most: int = -1) -> int:
    """For one byte, in strings or not."""
    # `count` looks at every byte, where `replace` skips from one mark to the next, and can stop early.
    return len(text) - len(text.replace(mark, b"", at_most))


def require_few_values(raw: bytes) -> None:
    if len(raw) < MAX_STRINGS * len(b'"",'):
        return
    structure = b"".join(structure_of(raw))
    _require_at_most(MAX_CONTAINERS, structure.count(b"{") + structure.count(b"["), "objects and lists")
    _require_at_most(MAX_VALUES, structure.count(b","), "values")
    exponents = (
        structure.count(b"e") + structure.count(b"E") - structure.count(b"ue") - structure.count(b"se")
    )
    _require_at_most(MAX_FLOATS, max(structure.count(b"."), exponents), "floats")


def structure_of(raw: bytes) -> Iterator[bytes]:
    """What each `PIECE` has outside the strings, less digits and spaces. It refuses too many strings."""
    quotes, open_escape = 0, b""
    for start in range(0, len(raw), PIECE):
        piece = open_escape + raw[start : start + PIECE]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        # Without the escapes, every other quote opens a string.
        parts = piece.split(b'"') if b'"' in piece else [piece]
        yield b"".join(parts[quotes % 2 :: 2]).translate(None, b"0123456789 \t\r\n")
        quotes += len(parts) - 1
        _require_at_most(MAX_STRINGS, quotes // 2, "strings and keys")


def _require_at_most(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise invalid(None, f"The body holds more than {limit} {what}. Send less at once.")
