"""A report as an HTTP response that is written while it is read from the database."""

from collections.abc import AsyncIterator, Iterator
from itertools import islice

from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIRequest
from django.db import connection
from django.http import HttpRequest, StreamingHttpResponse

from budgets.reports.formats import FAILURE_LINE, FORMATS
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
    """`for_spreadsheet` adds a byte-order mark: spreadsheets need one to read UTF-8, and scripts do not."""
    return streamed(request, FORMATS[format](report), format, "\ufeff" * for_spreadsheet)


def streamed(
    request: HttpRequest, lines: Iterator[str], format: str, start: str = ""
) -> StreamingHttpResponse:
    # The first rows are read before answering, so that a failing query still gets an error status.
    first = start + _next_piece(lines)
    pieces = _pieces(first, lines)
    # Under ASGI, Django would read a plain iterator to its end before it sent a byte.
    content = _read_in_thread(pieces) if isinstance(request, ASGIRequest) else pieces
    return StreamingHttpResponse(content, content_type=CONTENT_TYPES[format])


def _next_piece(lines: Iterator[str]) -> str:
    return "".join(islice(lines, ROWS_PER_PIECE))


def _pieces(piece: str, lines: Iterator[str]) -> Iterator[str]:
    while piece:
        yield piece
        try:
            piece = _next_piece(lines)
        except Exception:
            # Status 200 is already sent, so mark the failure in the file. Raising breaks the connection.
            yield FAILURE_LINE
            raise


async def _read_in_thread(pieces: Iterator[str]) -> AsyncIterator[str]:
    while piece := await sync_to_async(_advance)(pieces):
        yield piece


def _advance(pieces: Iterator[str]) -> str:
    try:
        return next(pieces, "")
    finally:
        # Return the database connection to the pool. A slow reader would hold it, and a failure leak it.
        connection.close()
