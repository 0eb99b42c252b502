"""Reads the lines of a batch's input file."""

import codecs
import contextlib
import re
from collections.abc import AsyncGenerator, Hashable
from functools import partial
from typing import NamedTuple

from llmflow.core.turns import bulk
from proxy.batches import files
from proxy.batches.models import File
from proxy.endpoints import heavy_json
from proxy.endpoints.rewriting.parsing import encode, parse
from proxy.errors import ApiError

# So much is split into lines before others get a turn.
STEP_BYTES = 16 * 1024
# For what a line holds besides its body.
ENVELOPE_BYTES = 4096

# A line with the blank ones that follow it, so that millions of those take no time. Or the start of a line.
_PIECE = re.compile(rb"[^\n]*+\n(?:\s*\n)?|[^\n]+")


class Line(NamedTuple):
    # As an editor counts, from 1 and with the blank ones.
    number: int
    text: bytes


class LineRequest(NamedTuple):
    custom_id: str
    body: bytes


class LineTooLong(ApiError):
    def __init__(self, number: int, start: bytes, limit: int) -> None:
        message = f"A request is limited to {limit:,} bytes, and this line is longer. Send less in each."
        super().__init__(413, "request_too_large", message)
        self.line = Line(number, start)


async def read_lines(file: File, max_bytes: int | None = None) -> AsyncGenerator[Line]:
    """Those that are not blank. One that is longer than `max_bytes` ends the reading."""
    number, unfinished, follows_return = 1, bytearray(), False
    async with contextlib.aclosing(_steps(file)) as steps:
        async for step in steps:
            # A CRLF may have been cut in two.
            rest = step.removeprefix(b"\n") if follows_return else step
            follows_return = step.endswith(b"\r")
            for piece in _PIECE.findall(rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")):
                unfinished += piece.partition(b"\n")[0]
                if max_bytes and len(unfinished) > max_bytes + ENVELOPE_BYTES:
                    raise LineTooLong(number, bytes(unfinished[:ENVELOPE_BYTES]), max_bytes)
                if piece.endswith(b"\n"):
                    # Files that were joined end to end have a byte-order mark each.
                    text, unfinished = bytes(unfinished).removeprefix(codecs.BOM_UTF8).strip(), bytearray()
                    if text:
                        yield Line(number, text)
                    number += piece.count(b"\n")


async def _steps(file: File) -> AsyncGenerator[bytes]:
    """They end with a line break, whether or not the file does."""
    async with contextlib.aclosing(files.read(file)) as parts:
        async for part in parts:
            for start in range(0, len(part), STEP_BYTES):
                await bulk.ask(["files", file.team_id, file.id])
                yield part[start : start + STEP_BYTES]
    yield b"\n"


async def request_of(line: Line, whose: Hashable) -> LineRequest:
    """For a line of a file that has been validated."""
    return await heavy_json.work_on(line.text, partial(_request_of, line.text), whose=whose)


def _request_of(text: bytes) -> LineRequest:
    fields = parse(text)
    # A result is one JSON value, whatever the script that the body was copied from asked for.
    for name in ("stream", "stream_options"):
        fields["body"].pop(name, None)
    return LineRequest(fields["custom_id"], encode(fields["body"]))
