"""A body is parsed and written anew, so the engine cannot read it differently from the gateway."""

import json
import math
import re
from typing import Any, NoReturn

import orjson

from proxy.endpoints.json_structure import PIECE, count_of, require_few_values
from proxy.endpoints.prepared import Body
from proxy.engines.client import trimmed
from proxy.errors import invalid

# No JSON writer escapes a plain letter; in a key it is there to slip past a filter.
_ESCAPED_LETTER = re.compile(rb"\\u00(?:[46][1-9a-fA-F]|[57][0-9aA]|5[fF])")
_ESCAPED_KEY = re.compile(rb'[{,]\s*+"\w*+(?:%b\w*+)++"\s*+:' % _ESCAPED_LETTER.pattern)
_ESCAPED_LETTER_OR_COLON = re.compile(rb"\\u00(?:3[aA]|[4-7])")
_HALF_A_PAIR = re.compile("[\ud800-\udfff]")
# How orjson ends a number that it has made a float of, if that was an integer beyond 64 bits.
_LARGE_FLOAT = re.compile(rb"e\+[0-9]+[],}]")
_LONGEST_MATCH = 1024
_TOO_DEEP = "The body is nested too deeply."


def parse(raw: bytes) -> Body:
    require_few_values(raw)
    body = _parse_plain(raw) or _parse_carefully(raw)
    if not isinstance(body, dict):
        raise invalid(None, "The body must be a JSON object.")
    return body


def encode(body: Body) -> bytes:
    try:
        return trimmed(orjson.dumps(body))
    except orjson.JSONEncodeError as error:
        if "Recursion" in str(error):
            raise invalid(None, _TOO_DEEP) from None
    # It holds an integer beyond 64 bits. Written in pieces, it lets the event loop run meanwhile.
    try:
        return "".join(_encoder.iterencode(body)).encode()
    except RecursionError:
        raise invalid(None, _TOO_DEEP) from None


def decode(encoded: bytes) -> Body:
    """Reads what `encode` wrote, digit for digit."""
    body = _parse_plain(encoded) or json.loads(encoded)
    assert isinstance(body, dict)
    return body


def _parse_plain(raw: bytes) -> Any:
    """The usual body, several times faster; None for one that needs a closer look.

    orjson lets the last of two equal keys win without a word. But a lost key takes its colon with it,
    and only a \\u escape could add one, so writing the body back shows whether any was lost.
    """
    try:
        body = orjson.loads(raw)
        written = orjson.dumps(body)
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        return None
    if written == raw:
        return body
    if b"\\u00" in raw and _holds(raw, _ESCAPED_LETTER_OR_COLON):
        return None
    has_large_float = b"+" in written and _holds(written, _LARGE_FLOAT)
    return None if has_large_float or count_of(b":", written) != count_of(b":", raw) else body


def _parse_carefully(raw: bytes) -> Any:
    try:
        body = _decoder.decode(raw.decode("utf-8-sig"))
        if b"\\ud" in raw or b"\\uD" in raw:
            body = _without_half_pairs(body)
    except json.JSONDecodeError as error:
        raise invalid(None, f"The body is not valid JSON: {error}.") from None
    except UnicodeDecodeError:
        raise invalid(None, "The body is not UTF-8.") from None
    except RecursionError:
        raise invalid(None, _TOO_DEEP) from None
    if _holds(raw, _ESCAPED_LETTER) and _holds(raw, _ESCAPED_KEY):
        raise invalid(None, "The body has a key spelt with \\u escapes. Write its letters plainly.")
    return body


def _without_half_pairs(value: Any) -> Any:
    """JavaScript leaves half an emoji where it cuts a string, and no engine takes one. It becomes U+FFFD."""
    if isinstance(value, dict):
        return _unique([(_without_half_pairs(key), _without_half_pairs(item)) for key, item in value.items()])
    if isinstance(value, list):
        return [_without_half_pairs(item) for item in value]
    if isinstance(value, str) and not value.isascii():
        pieces = (value[start : start + PIECE] for start in range(0, len(value), PIECE))
        return "".join(_HALF_A_PAIR.sub("\ufffd", piece) for piece in pieces)
    return value


def _holds(text: bytes, pattern: re.Pattern[bytes]) -> bool:
    starts = range(0, len(text), PIECE)
    return any(pattern.search(text, start, start + PIECE + _LONGEST_MATCH) for start in starts)


def _unique(pairs: list[tuple[str, Any]]) -> Body:
    if len(fields := dict(pairs)) != len(pairs):
        raise invalid(None, "The body has a duplicate key. Send each key once.")
    return fields


def _no_constant(name: str) -> NoReturn:
    raise invalid(None, f"The body holds {name}, which is not JSON.")


def _integer(digits: str) -> int:
    """Converting takes time with the square of the length. The largest float has 309 digits."""
    if len(digits) > 400:
        raise invalid(None, "The body holds an absurdly long number.")
    return int(digits)


def _finite(digits: str) -> float:
    if math.isinf(number := float(digits)):
        raise invalid(None, "The body holds a number that is too large for a float.")
    return number


_decoder = json.JSONDecoder(
    object_pairs_hook=_unique, parse_constant=_no_constant, parse_int=_integer, parse_float=_finite
)
_encoder = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
