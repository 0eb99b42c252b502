"""Reads the fields that the gateway counts by.

Engines take "8" for 8 and "true" for true. Each reader here writes the plain form back, so that
what was counted is what the engine sees.
"""

import re

from llmflow.core.config.schema import Model
from proxy.endpoints.prepared import Body
from proxy.errors import invalid

MAX_INTEGER = 2**31 - 1
# llama.cpp obeys these even in an API that has no such fields.
LLAMACPP_SIZES = ("n", "n_cmpl", "n_predict", "max_completion_tokens")

_WHOLE_NUMBER = re.compile(r"\s*([+-]?[0-9]{1,18})(?:\.0*)?\s*")
_FLAGS = {True: True, False: False, "true": True, "false": False}


def integer(body: Body, field: str, minimum: int = 1, maximum: int = MAX_INTEGER) -> int | None:
    if (value := body.pop(field, None)) is None:
        return None
    if isinstance(value, str | float) and (match := _WHOLE_NUMBER.fullmatch(str(value))):
        value = int(match[1])
    if type(value) is not int or not minimum <= value <= maximum:
        raise invalid(field, f'"{field}" must be a whole number from {minimum} to {maximum}.')
    body[field] = value
    return value


def flag(body: Body, field: str) -> bool:
    if (value := body.pop(field, None)) is None:
        return False
    if (
        not isinstance(value, int | str)
        or (value := value.lower() if isinstance(value, str) else value) not in _FLAGS
    ):
        raise invalid(field, f'"{field}" must be true or false.')
    body[field] = _FLAGS[value]
    return _FLAGS[value]


def no_stream(body: Body) -> None:
    if flag(body, "stream"):
        raise invalid("stream", "This endpoint's answer cannot be streamed.")


def options(body: Body, field: str) -> Body:
    if (value := body.get(field)) is not None and not isinstance(value, dict):
        raise invalid(field, f'"{field}" must be an object.')
    return value or {}


def messages(body: Body) -> None:
    value = body.get("messages")
    if not isinstance(value, list) or set(map(type, value)) != {dict}:
        raise invalid("messages", '"messages" is required, as a list of one or more objects.')
    for message in value:
        if None in message.values():
            drop_nulls(message)
            # llama.cpp takes null for the content of a turn that has none, but not its absence.
            message.setdefault("content", None)


def drop_nulls(holder: object) -> None:
    """An optional field that is null is absent. Engines refuse some nulls, and fail on others."""
    if isinstance(holder, dict) and None in holder.values():
        for field in [field for field, value in holder.items() if value is None]:
            del holder[field]


def refuse(body: Body, reasons: dict[str, str]) -> None:
    """For the fields that an engine would ignore, and so give an answer that was not asked for."""
    for field, reason in reasons.items():
        if body.get(field):
            raise invalid(field, reason)


def count_inputs(body: Body, field: str) -> int:
    """A string or a list of token IDs is one input; any other list is one for each item."""
    value = body.get(field)
    if isinstance(value, str):
        return 1
    if isinstance(value, list) and value:
        kinds = set(map(type, value))
        if kinds == {int}:
            return 1
        if kinds <= {str, list}:
            return len(value)
    raise invalid(field, f'"{field}" is required: a string, a list of token IDs, or a list of either.')


def output_limit(body: Body, field: str, model: Model) -> int | None:
    if (limit := capped(integer(body, field), model)) is not None:
        body[field] = limit
    return limit


def capped(max_tokens: int | None, model: Model) -> int | None:
    cap = model.max_output_tokens
    return cap if cap and (max_tokens is None or max_tokens > cap) else max_tokens
