"""Gathers a request's body, unpacked, within its limit and the account of memory."""

import io
import zlib

from llmflow.core.turns import bulk
from proxy.errors import ApiError, body_too_large, invalid
from proxy.limits.memory import Allotment

_PACKED = ("gzip", "x-gzip", "deflate")
# Tells gzip's header from that of deflate.
_EITHER_HEADER = zlib.MAX_WBITS | 32
# So much is unpacked before other bodies get a turn.
STEP_BYTES = 256 * 1024
# gzip may be several members, one after another. Each takes a step, though it may be 20 bytes long.
MAX_MEMBERS = 1024


class ArrivingBody:
    def __init__(self, declared_length: str, encoding: str, limit: int, allotment: Allotment) -> None:
        """Refuses what the headers already rule out, so that the client need not send it."""
        if declared_length.isdecimal() and float(declared_length) > limit:
            raise body_too_large(limit)
        self._encoding = encoding.strip().lower()
        if self._encoding not in ("", "identity", *_PACKED):
            message = f"Content-Encoding {encoding[:40]!r} is not supported. Send the body plain, or as gzip."
            raise ApiError(415, "unsupported_encoding", message, quotes_request=True)
        self._unpacker = zlib.decompressobj(_EITHER_HEADER) if self._encoding in _PACKED else None
        self._limit, self._allotment = limit, allotment
        self._content, self._received_bytes, self._members = io.BytesIO(), 0, 1

    async def add(self, piece: bytes) -> None:
        self._received_bytes += len(piece)
        if not self._unpacker:
            self._keep(piece)
            return
        while piece:
            if self._unpacker.eof:
                self._unpacker, self._members = zlib.decompressobj(_EITHER_HEADER), self._members + 1
                if self._members > MAX_MEMBERS:
                    raise invalid(None, f"The body has over {MAX_MEMBERS} gzip members. Pack it as one.")
            self._keep(b"", besides=len(piece))
            # A few bytes can unpack to megabytes, and many such bodies at once would stop every stream.
            await bulk.ask(self._allotment.holder)
            try:
                self._keep(self._unpacker.decompress(piece, STEP_BYTES))
            except zlib.error:
                raise self._damaged() from None
            piece = self._unpacker.unconsumed_tail or self._unpacker.unused_data

    def whole(self) -> bytes:
        if self._unpacker and self._received_bytes and not self._unpacker.eof:
            raise self._damaged()
        return self._content.getvalue()

    def _keep(self, data: bytes, besides: int = 0) -> None:
        size = self._content.tell() + len(data)
        if max(size, self._received_bytes) > self._limit:
            raise body_too_large(self._limit)
        self._allotment.resize(size + besides)
        self._content.write(data)

    def _damaged(self) -> ApiError:
        return invalid(None, f"Content-Encoding says {self._encoding}, but the body is not, or is cut short.")
