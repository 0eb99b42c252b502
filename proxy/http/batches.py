"""/v1/batches."""

from functools import partial
from typing import Any

import orjson

from accounts.callers import Caller
from proxy.batches import batches, files
from proxy.batches.models import Batch, Owner
from proxy.batches.models.batches import COMPLETION_WINDOW
from proxy.endpoints.prepared import Body
from proxy.endpoints.rewriting.parsing import parse
from proxy.errors import invalid, unknown_endpoint
from proxy.gateway import Gateway
from proxy.http import places
from proxy.http.pages import page
from proxy.http.request import AsgiRequest
from proxy.http.sink import HttpSink

LISTED, MAX_LISTED = 20, 100
MAX_PAIRS, MAX_NAME_LENGTH, MAX_VALUE_LENGTH = 16, 64, 512
# Room for the most metadata, with every character escaped.
MAX_BODY_BYTES = 128 * 1024
LEAST_OUTPUT_SECONDS, MOST_OUTPUT_SECONDS = 3600, 30 * 24 * 3600


async def answer(
    gateway: Gateway, request: AsgiRequest, sink: HttpSink, caller: Caller, rest: tuple[str, ...]
) -> None:
    query = partial(places.query_as, caller)
    match rest:
        case () if sink.require_method("GET", "POST") == "GET":
            body = await query(lambda owner: page(Batch.objects.of(owner), request, LISTED, MAX_LISTED))
        case ():
            fields = parse(await request.read_body(MAX_BODY_BYTES))
            body = await query(partial(_create, caller, fields, request.tags))
        case (batch_id,):
            sink.require_method("GET")
            body = await query(lambda owner: _json(batches.find(owner, batch_id)))
        case (batch_id, "cancel"):
            sink.require_method("POST")
            body = await query(lambda owner: _json(batches.cancel(batches.find(owner, batch_id))))
        case _:
            raise unknown_endpoint("A batch has /v1/batches/ID and /v1/batches/ID/cancel.")
    await sink.respond(200, body)


def _json(batch: Batch) -> bytes:
    return orjson.dumps(batch.describe())


def _create(caller: Caller, fields: Body, tags: str, owner: Owner) -> bytes:
    if not isinstance(file_id := fields.get("input_file_id"), str):
        raise invalid("input_file_id", '"input_file_id" is required. POST /v1/files gives one.')
    if fields.get("completion_window") not in (COMPLETION_WINDOW, None):
        raise invalid("completion_window", f'"completion_window" must be "{COMPLETION_WINDOW}".')
    metadata, seconds = _metadata(fields.get("metadata")), _seconds(fields.get("output_expires_after"))
    file = files.find(owner, file_id)
    return _json(batches.create(caller, file, fields.get("endpoint", ""), metadata, seconds, tags, owner))


def _metadata(pairs: Any) -> dict[str, str] | None:
    if pairs is None:
        return None
    if not (isinstance(pairs, dict) and len(pairs) <= MAX_PAIRS):
        raise invalid("metadata", f'"metadata" must be an object with up to {MAX_PAIRS} pairs.')
    for name, value in pairs.items():
        if len(name) > MAX_NAME_LENGTH or not isinstance(value, str) or len(value) > MAX_VALUE_LENGTH:
            message = (
                f'In "metadata", a name may have {MAX_NAME_LENGTH} characters, '
                f"and a value must be a string of up to {MAX_VALUE_LENGTH}."
            )
            raise invalid("metadata", message)
    return pairs


def _seconds(expiry: Any) -> int | None:
    match expiry:
        case None:
            return None
        case {"anchor": "created_at", "seconds": int(seconds)} if (
            LEAST_OUTPUT_SECONDS <= seconds <= MOST_OUTPUT_SECONDS
        ):
            return seconds
    message = (
        '"output_expires_after" must have the "anchor" "created_at", '
        f'and "seconds" from {LEAST_OUTPUT_SECONDS} to {MOST_OUTPUT_SECONDS}.'
    )
    raise invalid("output_expires_after", message)
