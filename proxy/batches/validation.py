"""Checks an input file before any of it runs. No problem quotes the file, so they can be stored in clear."""

import codecs
import contextlib
import hashlib
import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from accounts.callers import Caller
from llmflow.core import config
from proxy.batches.input_lines import Line, LineTooLong, read_lines
from proxy.batches.models import File
from proxy.endpoints import ALL_ENDPOINTS, heavy_json
from proxy.endpoints.prepared import UnknownModel
from proxy.endpoints.rewriting.model_checks import ModelRefused, require_kind
from proxy.endpoints.rewriting.parsing import parse
from proxy.endpoints.rewriting.prepare import find_model
from proxy.engines.catalogue import Catalogue
from proxy.errors import ApiError

# Each endpoint that a batch can use, with the field that none of its requests can do without.
_PROMPT_FIELDS = {
    "/v1/chat/completions": "messages",
    "/v1/completions": "prompt",
    "/v1/embeddings": "input",
    "/v1/responses": "input",
}
ENDPOINTS = tuple(_PROMPT_FIELDS)
MAX_PROBLEMS = 100
MAX_CUSTOM_ID_LENGTH = 512

_ONE_TO_A_LINE = "Write each request as one JSON object on a line of its own"
_SHAPE = '{"custom_id": "1", "method": "POST", "url": "/v1/...", "body": {...}}'
# By how its first line begins: what a file is instead, and what to do.
_OTHER_FORMATS = [
    (re.compile(pattern, re.DOTALL), advice)
    for pattern, advice in [
        (rb"\x1f\x8b|PK\x03\x04", f"The file is compressed, or is a spreadsheet. {_ONE_TO_A_LINE}."),
        (
            b"|".join([codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, rb".?\x00"]),
            "The file is UTF-16 or UTF-32. Save it as UTF-8.",
        ),
        (rb"#|//|```", "The file begins with a comment or a code fence. Leave only the requests in it."),
        (rb"\[", f"The file is a JSON array. {_ONE_TO_A_LINE}, as `jq -c '.[]'` does."),
        (rb"\{$", f"The file's JSON is spread over many lines. {_ONE_TO_A_LINE}, as `jq -c .` does."),
        (rb"[^{,;\t]*[,;\t]", f"The file looks like a CSV table. {_ONE_TO_A_LINE}: {_SHAPE}"),
    ]
]


@dataclass
class Checked:
    # The model's own name, also if the file uses an alias.
    model: str = ""
    lines: int = 0
    # As OpenAI lists them in a batch's `errors`.
    problems: list[dict[str, Any]] = field(default_factory=list)

    def add(self, line: int | None, code: str, message: str, param: str | None = None) -> None:
        self.problems.append({"code": code, "message": message, "param": param, "line": line})


class _Problem(NamedTuple):
    code: str
    message: str
    param: str | None = None


class _Sound(NamedTuple):
    """What has to be compared with the other lines, of one that is sound by itself."""

    # A digest, so that the memory for 50,000 does not depend on their length.
    custom_id: bytes
    model: str


async def validate(file: File, endpoint: str, caller: Caller, catalogue: Catalogue) -> Checked:
    """What is wrong with a body's other fields shows when its line runs, in the error file."""
    active = config.current()
    comparison = _Comparison(endpoint, caller, catalogue)
    checked = comparison.checked
    try:
        async with contextlib.aclosing(read_lines(file, active.limits.max_body_bytes)) as lines:
            async for line in lines:
                if not checked.lines and (advice := _other_format(line)):
                    checked.add(line.number, "invalid_json_line", advice)
                    break
                checked.lines += 1
                if checked.lines > (limit := active.batches.max_lines):
                    message = f"A batch is limited to {limit:,} requests. Split the file before this line."
                    checked.add(line.number, "too_many_tasks", message)
                    break
                examine = partial(_examine, line.text, endpoint)
                comparison.add(line.number, await heavy_json.work_on(line.text, examine, whose=caller.person))
                if len(checked.problems) >= MAX_PROBLEMS:
                    break
    except LineTooLong as error:
        if not checked.lines and (advice := _other_format(error.line)):
            checked.add(error.line.number, "invalid_json_line", advice)
        else:
            checked.add(error.line.number, "invalid_request", error.message)
    if not (checked.lines or checked.problems):
        checked.add(None, "empty_file", f"The file holds no request. {_ONE_TO_A_LINE}: {_SHAPE}")
    return checked


async def endpoint_of(file: File) -> str:
    """The one that its first line names. If that names none, any will do: `validate` then says why."""
    try:
        async with contextlib.aclosing(read_lines(file, config.current().limits.max_body_bytes)) as lines:
            if first := await anext(lines, None):
                return await heavy_json.work_on(first.text, partial(_endpoint_in, first.text), whose=file.id)
    except ApiError as error:
        if error.status not in (400, 413):
            raise
    return ENDPOINTS[0]


def _endpoint_in(text: bytes) -> str:
    url = parse(text).get("url")
    return next((endpoint for endpoint in ENDPOINTS if _names(url, endpoint)), ENDPOINTS[0])


def _names(url: object, endpoint: str) -> bool:
    # Azure's examples leave out the /v1.
    return str(url).strip().strip("/").removeprefix("v1/") == endpoint.removeprefix("/v1/")


def _other_format(first: Line) -> str | None:
    return next((advice for pattern, advice in _OTHER_FORMATS if pattern.match(first.text[:1024])), None)


def _examine(text: bytes, endpoint: str) -> _Sound | _Problem:
    try:
        fields = parse(text)
    except ApiError as error:
        # The parser speaks of a request's body, which it takes to begin on line 1.
        cause = re.sub(r"line 1 (column \d+) \(char \d+\)", r"\1", error.message.replace("body", "line"))
        advice = "Save the file as UTF-8" if "UTF-8" in cause else _ONE_TO_A_LINE
        return _Problem("invalid_json_line", f"{cause} {advice}.")
    custom_id, url, body = fields.get("custom_id"), fields.get("url"), fields.get("body")
    if not isinstance(body, dict):
        return _Problem("invalid_request", f'"body" must hold the request, as an object: {_SHAPE}', "body")
    if not (isinstance(custom_id, str) and 0 < len(custom_id) <= MAX_CUSTOM_ID_LENGTH):
        message = f'Give the line a "custom_id" in quotes, of 1 to {MAX_CUSTOM_ID_LENGTH} characters.'
        return _Problem("invalid_request", message, "custom_id")
    if str(fields.get("method")).strip().upper() != "POST":
        return _Problem("invalid_request", 'Give the line "method": "POST".', "method")
    if not _names(url, endpoint):
        message = f'"url" must be the batch\'s endpoint, "{endpoint}". Make a batch for each endpoint.'
        return _Problem("url_mismatch", message, "url")
    if not (isinstance(model := body.get("model"), str) and model):
        return _Problem("invalid_request", 'Name the "model" in the body, as a string.', "body.model")
    if body.get(name := _PROMPT_FIELDS[endpoint]) is None:
        return _Problem("invalid_request", f'{endpoint} needs "{name}" in the body.', f"body.{name}")
    return _Sound(hashlib.blake2b(custom_id.encode(), digest_size=16).digest(), model)


class _Comparison:
    """Holds each line against those before it."""

    def __init__(self, endpoint: str, caller: Caller, catalogue: Catalogue) -> None:
        self.checked = Checked()
        self._endpoint, self._caller, self._catalogue = ALL_ENDPOINTS[endpoint], caller, catalogue
        self._first_lines: dict[bytes, int] = {}
        self._line_of_model = 0

    def add(self, number: int, line: _Sound | _Problem) -> None:
        if problem := line if isinstance(line, _Problem) else self._compare(number, line):
            self.checked.add(number, *problem)

    def _compare(self, number: int, line: _Sound) -> _Problem | None:
        if (first := self._first_lines.setdefault(line.custom_id, number)) != number:
            message = f'Line {first} has the same "custom_id". Give each line its own.'
            return _Problem("duplicate_custom_id", message, "custom_id")
        try:
            model = find_model(line.model, self._caller, self._catalogue)
            require_kind(model, self._endpoint, self._caller, self._catalogue)
        except ModelRefused as refusal:
            return _Problem(refusal.code, refusal.message, "body.model")
        except UnknownModel:
            message = "This line's model does not exist. GET /v1/models lists those that you may use."
            return _Problem("model_not_found", message, "body.model")
        if not self.checked.model:
            self.checked.model, self._line_of_model = model.name, number
        if model.name != self.checked.model:
            message = f"Line {self._line_of_model} names another model. Make a batch for each model."
            return _Problem("model_mismatch", message, "body.model")
        return None
