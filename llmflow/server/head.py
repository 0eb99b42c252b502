"""Reads the usual head of an inference request in one step, where Twisted takes a dozen calls a line.

It accepts a strict part of what Twisted does, and refuses nothing: every other head is left to Twisted.
"""

import re
from typing import NamedTuple

Fields = list[tuple[bytes, bytes]]

_HEAD = re.compile(rb"POST (/[!-~]*+) HTTP/1\.1\r\n((?:[-A-Za-z0-9]++:[ -~]*+\r\n){1,64}+)\r\n")
_FIELD = re.compile(rb"([^:]++):([^\r]*+)\r\n")
_LENGTH = re.compile(rb"[1-9][0-9]{0,11}")
# These change how a request is read, answered or refused.
_UNUSUAL = frozenset({b"transfer-encoding", b"expect", b"origin"})


class Head(NamedTuple):
    target: bytes
    # With their names in lower case.
    fields: Fields
    content_length: bytes
    size: int


def usual_head(data: bytes, max_bytes: int) -> Head | None:
    if not (match := _HEAD.match(data, 0, max_bytes)):
        return None
    fields = [(name.lower(), value.strip()) for name, value in _FIELD.findall(match[2])]
    named = dict(fields)
    if len(named) < len(fields) or not _UNUSUAL.isdisjoint(named):
        return None
    length, connection = named.get(b"content-length", b""), named.get(b"connection", b"keep-alive")
    if not _LENGTH.fullmatch(length) or connection.lower() != b"keep-alive":
        return None
    return Head(match[1], fields, length, match.end())
