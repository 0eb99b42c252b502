"""Reads what a server says of itself when it joins or renews."""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import orjson

from llmflow.core.config import values
from llmflow.core.config.problems import suggestion
from llmflow.core.config.schema.cluster import MAX_SLOTS
from llmflow.core.times import parse_time
from proxy.engines.catalogue import Joined
from proxy.errors import ApiError
from proxy.models import MAX_URL_LENGTH

MAX_BODY_BYTES = 4096
DEFAULT_LEASE, MIN_LEASE, MAX_LEASE = 30.0, 1, 600

_REQUIRED = ("model", "base_url")


def read_server(name: str, body: bytes) -> Joined:
    try:
        given = orjson.loads(body)
    except orjson.JSONDecodeError:
        given = None
    if not isinstance(given, dict):
        message = 'The body must be a JSON object, like {"model": "llama", "base_url": "http://node1:8000"}.'
        raise ApiError(400, "parse_error", message)
    if unknown := next((field for field in given if field not in _READERS), None):
        raise wrong(unknown[:64], f"is not a field{suggestion(unknown, _READERS)}")
    fields = {field: read_field(field, given.get(field)) for field in _READERS}
    if missing := next((field for field in _REQUIRED if fields[field] is None), None):
        raise wrong(missing, "is required")
    fields |= {"lease": fields["lease"] or DEFAULT_LEASE, "drain": bool(fields["drain"])}
    return Joined(name=read_name(name), **fields)


def read_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name):
        raise wrong("name", "must be up to 64 letters, digits and . _ -, starting with a letter or digit")
    return name


def read_field(field: str, value: object) -> Any:
    """An empty text counts as absent, since that is what a shell makes of a variable that is not set."""
    try:
        return None if value in (None, "") else _READERS[field](value)
    except ValueError as error:
        raise wrong(field, str(error)) from None


def wrong(field: str, problem: str) -> ApiError:
    return ApiError(400, "invalid", f"{field} {problem}{'' if problem.endswith('?') else '.'}", param=field)


def _base_url(value: object) -> str:
    if re.match(r"[^/]*//[^/]*@", values.text(value)):
        raise ValueError("must not hold credentials; the gateway sends the key in the model's key_file")
    if len(url := values.engine_url(value)) > MAX_URL_LENGTH:
        raise ValueError(f"must be at most {MAX_URL_LENGTH} characters")
    return url


def _lease(value: object) -> float:
    text = str(value)
    seconds = values.parse_duration(f"{text}s" if text[-1].isdecimal() else text)
    if not MIN_LEASE <= seconds <= MAX_LEASE:
        raise ValueError(f'must be from "{MIN_LEASE}s" to "{MAX_LEASE // 60}m"')
    return seconds


def _ends_at(value: object) -> datetime:
    if re.fullmatch(r"[0-9]{1,10}(\.[0-9]+)?", text := str(value)):
        return datetime.fromtimestamp(float(text), UTC)
    # A date alone would be taken for its first second.
    if ":" not in text or not (moment := parse_time(text)):
        raise ValueError(
            "must be Unix seconds, or a time with Z or its offset like 2026-10-01T08:00:00+02:00"
        )
    return moment.astimezone(UTC)


_READERS: dict[str, Callable[[object], object]] = {
    "model": values.model_name,
    "base_url": _base_url,
    "max_active": lambda value: values.whole(1, MAX_SLOTS)(str(value)),
    "lease": _lease,
    "ends_at": _ends_at,
    "drain": values.boolean,
}
