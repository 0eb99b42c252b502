"""The lines of output and error files, as OpenAI writes them."""

import re
from typing import Any, NamedTuple

import orjson

from llmflow.core.request_ids import new_request_id

# A quotation mark inside an answer's text is escaped, so the text cannot pass for this.
_REASONING_TOKENS = re.compile(rb'"reasoning_tokens":\s*([0-9]{1,9})\b')


class Ending(NamedTuple):
    """Why a batch ends with lines that have no answer."""

    code: str
    message: str


CANCELLED = Ending("batch_cancelled", "The batch was cancelled before this request was answered.")
EXPIRED = Ending("batch_expired", "The batch expired before this request was answered.")


def answered(custom_id: str, request_id: str, status: int, body: bytes) -> bytes:
    # In JSON, a line break can only be white space.
    on_one_line = orjson.Fragment(body.replace(b"\n", b"").replace(b"\r", b""))
    response = {"status_code": status, "request_id": request_id, "body": on_one_line}
    return _line(custom_id, request_id, response, None)


def unanswered(custom_id: str, ending: Ending, request_id: str = "") -> bytes:
    return _line(custom_id, request_id or new_request_id(), None, ending._asdict())


def reasoning_tokens_in(body: bytes) -> int:
    found = _REASONING_TOKENS.match(body, max(0, body.rfind(b'"reasoning_tokens"')))
    return int(found[1]) if found else 0


def _line(custom_id: str, request_id: str, response: Any, error: Any) -> bytes:
    fields = {"id": f"batch_{request_id}", "custom_id": custom_id, "response": response, "error": error}
    return orjson.dumps(fields) + b"\n"
