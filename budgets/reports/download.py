"""A report as an HTTP response that is written while it is read from the database."""

from collections.abc import AsyncIterator, Iterator
from itertools import islice

from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIRequest
from django.db import connection
from django.http import HttpRequest, StreamingHttpResponse

from budgets.reports.formats import BROKEN_OFF, FORMATS
from budgets.reports.spend import Report

ROWS_PER_PIECE = 500
CONTENT_TYPES = {
    "csv": "text/csv; charset=utf-8",
    "json": "application/json",
    "parsable2": "text/plain; charset=utf-8",
}


def download(
    request: HttpRequest, report: Report, format: str, *, for_spreadsheet: bool = False
) -> StreamingHttpResponse:
    """A spreadsheet needs a byte-order mark to read UTF-8, and a script would trip over one."""
    lines = FORMATS[format](report)
    # Made now, so that a report which cannot start still gets an error status.
    first = "\ufeff" * for_spreadsheet + _next_piece(lines)
    pieces = _pieces(first, lines)
    # Under ASGI, Django would read a plain iterator to its end before it sent a byte.
    content = _off_the_loop(pieces) if isinstance(request, ASGIRequest) else pieces
    return StreamingHttpResponse(content, content_type=CONTENT_TYPES[format])


def _next_piece(lines: Iterator[str]) -> str:
    return "".join(islice(lines, ROWS_PER_PIECE))


def _pieces(piece: str, lines: Iterator[str]) -> Iterator[str]:
    while piece:
        yield piece
        try:
            piece = _next_piece(lines)
        except Exception:
            # The status has gone. Say so in the file, and let the server break the connection off.
            yield BROKEN_OFF
            raise


async def _off_the_loop(pieces: Iterator[str]) -> AsyncIterator[str]:
    while piece := await sync_to_async(_advance)(pieces):
        yield piece


def _advance(pieces: Iterator[str]) -> str:
    try:
        return next(pieces, "")
    finally:
        # A slow reader would keep the connection from the pool, and after a failure Django never returns it.
        connection.close()
