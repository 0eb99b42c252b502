"""Reads an engine's JSON, and tells an error from an answer. Engines of any age put one under status 200."""

import json
from typing import Any

import orjson

from proxy.engines.client import trimmed
from proxy.engines.failures import broken_answer, from_error_event
from proxy.engines.sse import data_of

END_MARK = b"[DONE]"

_NOT_AN_OBJECT = "The engine's answer was not a JSON object."


def read_object(data: bytes) -> dict[str, Any]:
    """Raises the failure, if it is one."""
    if not isinstance(answer := read_json(data), dict):
        raise broken_answer(_NOT_AN_OBJECT)
    if _is_error(answer):
        raise from_error_event(answer)
    return answer


def read_json(data: bytes | str) -> Any:
    """None if it is not JSON."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        pass
    # Python's engines write NaN and half a surrogate pair, and llama.cpp can cut a character in two.
    try:
        return json.loads(data if isinstance(data, str) else data.decode("utf-8-sig", errors="replace"))
    except (ValueError, RecursionError):
        return None


def write_json(answer: object) -> bytes:
    try:
        return trimmed(orjson.dumps(answer))
    except orjson.JSONEncodeError:
        pass
    # An answer repeats the client's tools, whose depth must not make it a failure that goes unbilled.
    try:
        return json.dumps(answer, separators=(",", ":")).encode()
    except RecursionError:
        raise broken_answer("The engine's answer was nested too deeply.") from None


def event_data(event: bytes) -> bytes | None:
    """None for a comment or a ping. Raises an error that comes in any other way than as data."""
    name, data = event_name(event), data_of(event)
    if name == "error":
        _raise_error(data or b"")
    if data is None:
        for line in event.split(b"\n"):
            # An older llama.cpp made up a field for its errors.
            if line.startswith(b"error:"):
                _raise_error(line.removeprefix(b"error:"))
        if event.lstrip().startswith(b"{"):
            # A plain answer, where a stream was asked for.
            read_object(event)
    return None if name == "ping" else data


def event_name(event: bytes) -> str | None:
    if b"event:" in event:
        for line in event.split(b"\n"):
            if line.startswith(b"event:"):
                return line.removeprefix(b"event:").strip().decode(errors="replace")
    return None


def named_event(kind: str, payload: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b" % (kind.encode(), write_json(payload))


def _is_error(answer: dict[str, Any]) -> bool:
    if answer.get("error") or "error" in (answer.get("object"), answer.get("type")):
        return True
    # FastAPI's form, and a flat one. An answer names its kind, or has choices or counts.
    is_answer = "choices" in answer or "usage" in answer or "object" in answer
    return not is_answer and ("detail" in answer or ("code" in answer and "message" in answer))


def _raise_error(data: bytes) -> None:
    error = read_json(data)
    raise from_error_event(error if isinstance(error, dict) else {"error": data.decode(errors="replace")})
