"""A body is parsed and written anew, so the engine cannot read it differently from the gateway."""

import json
import re
from typing import Any, NoReturn

import orjson

from proxy.endpoints.prepared import Body
from proxy.errors import invalid

# No JSON writer escapes a plain letter; in a key it is there to slip past a filter.
_ESCAPED_LETTER = re.compile(rb"\\u00(?:[46][1-9a-fA-F]|[57][0-9aA]|5[fF])")
_ESCAPED_KEY = re.compile(rb'[{,]\s*+"\w*+(?:%b\w*+)++"\s*+:' % _ESCAPED_LETTER.pattern)
# No stream moves while a body is read, and it is objects and lists that take the time.
MAX_CONTAINERS = 250_000
_TOO_DEEP = "The body is nested too deeply."


def _unique(pairs: list[tuple[str, Any]]) -> Body:
    if len(fields := dict(pairs)) != len(pairs):
        raise invalid(None, "The body has a duplicate key. Send each key once.")
    return fields


def _no_constant(name: str) -> NoReturn:
    raise invalid(None, f"The body holds {name}, which is not JSON.")


_decoder = json.JSONDecoder(object_pairs_hook=_unique, parse_constant=_no_constant)


def _is_crowded(raw: bytes) -> bool:
    if len(raw) < MAX_CONTAINERS or raw.count(b"{") + raw.count(b"[") <= MAX_CONTAINERS:
        return False
    # Brackets in a prompt do not count. Without its escapes, every other quote opens a string.
    structure = b"".join(raw.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    return structure.count(b"{") + structure.count(b"[") > MAX_CONTAINERS


def parse(raw: bytes) -> Body:
    if _is_crowded(raw):
        raise invalid(
            None, f"The body holds more than {MAX_CONTAINERS} objects and lists. Send less at once."
        )
    body = _parse_plain(raw) or _parse_carefully(raw)
    if not isinstance(body, dict):
        raise invalid(None, "The body must be a JSON object.")
    return body


def _parse_plain(raw: bytes) -> Any:
    """The usual body, several times faster; None for one that needs a closer look.

    orjson lets the last of two equal keys win without a word. But a lost key takes its quotes with it,
    and only a \\u escape could add one, so writing the body back shows whether any was lost.
    """
    if b"\\u00" in raw:
        return None
    try:
        body = orjson.loads(raw)
        return body if _quotes_in(orjson.dumps(body)) == _quotes_in(raw) else None
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        return None


def _quotes_in(text: bytes) -> int:
    # `count` looks at every byte, where `replace` skips from one quote to the next.
    return len(text) - len(text.replace(b'"', b""))


def _parse_carefully(raw: bytes) -> Any:
    try:
        body = _decoder.decode(raw.decode("utf-8-sig"))
    except json.JSONDecodeError as error:
        raise invalid(None, f"The body is not valid JSON: {error}.") from None
    except ValueError:
        raise invalid(None, "The body is not UTF-8, or holds an absurdly long number.") from None
    except RecursionError:
        raise invalid(None, _TOO_DEEP) from None
    if _ESCAPED_LETTER.search(raw) and _ESCAPED_KEY.search(raw):
        raise invalid(None, "The body has a key spelt with \\u escapes. Write its letters plainly.")
    return body


def encode(body: Body) -> bytes:
    try:
        return orjson.dumps(body)
    except orjson.JSONEncodeError as error:
        # Half a surrogate pair, an integer beyond 64 bits, or more than 255 levels.
        message = _TOO_DEEP if "Recursion" in str(error) else f"The body cannot be passed on: {error}."
        raise invalid(None, message) from None
