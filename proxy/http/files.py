"""/v1/files. The console's uploads and downloads go through here too."""

import contextlib
from collections.abc import AsyncIterator
from functools import partial

import orjson
from django.utils.http import content_disposition_header

from accounts.callers import Caller
from llmflow.core.db.queries import run_query
from proxy.batches import files
from proxy.batches.drafts import PART_BYTES
from proxy.batches.models import File, Owner
from proxy.errors import ClientGone, unknown_endpoint
from proxy.gateway import Gateway
from proxy.http import places
from proxy.http.pages import page
from proxy.http.request import AsgiRequest
from proxy.http.sink import HttpSink
from proxy.http.upload_form import UploadForm
from proxy.limits import memory
from proxy.pipeline.interrupts import Interruptible

MAX_LISTED = 10_000
# A part as it is, sealed, and on its way to or from the storage.
TRANSFER_BYTES = 3 * PART_BYTES


async def answer(
    gateway: Gateway, request: AsgiRequest, sink: HttpSink, caller: Caller, rest: tuple[str, ...]
) -> None:
    query = partial(places.query_as, caller)
    match rest:
        case () if sink.require_method("GET", "POST") == "GET":
            await _respond(request, sink, await query(partial(_listing, request)))
        case ():
            file = await receive_upload(request, await query(lambda owner: owner))
            await sink.respond(200, orjson.dumps(file.describe()))
        case (file_id,) if sink.require_method("GET", "DELETE") == "GET":
            file = await query(lambda owner: files.find(owner, file_id))
            await sink.respond(200, orjson.dumps(file.describe()))
        case (file_id,):
            await query(lambda owner: files.delete(files.find(owner, file_id)))
            await files.remove_if_possible(file_id)
            await sink.respond(200, orjson.dumps({"id": file_id, "object": "file", "deleted": True}))
        case (file_id, "content"):
            sink.require_method("GET")
            await send_content(request, sink, await query(lambda owner: files.find(owner, file_id)))
        case _:
            raise unknown_endpoint("A file has /v1/files/ID and /v1/files/ID/content.")


def _listing(request: AsgiRequest, owner: Owner) -> bytes:
    listed = File.objects.of(owner).available()
    if purposes := request.query("purpose"):
        listed = listed.filter(purpose__in=set(purposes).intersection(File.Purpose.values))
    return page(listed, request, MAX_LISTED, MAX_LISTED)


async def _respond(request: AsgiRequest, sink: HttpSink, body: bytes) -> None:
    """For an answer that may be long, and wait for its client."""
    async with _holding(request, len(body)):
        await sink.respond(200, body)


async def receive_upload(request: AsgiRequest, owner: Owner) -> File:
    form = UploadForm(request)
    async with (
        places.transfers.take(request.holder),
        files.writing(owner, File.Purpose.INPUT, form.least_bytes) as draft,
    ):
        async with _holding(request, TRANSFER_BYTES):
            await form.read(draft.write)
            await draft.close()
        return await run_query(draft.publish, form.filename, form.expires_after)


async def send_content(request: AsgiRequest, sink: HttpSink, file: File) -> None:
    # Left unread, the empty body of a GET would be taken for the client's leaving.
    await request.read_body()
    async with (
        places.transfers.take(request.holder),
        _holding(request, TRANSFER_BYTES) as block,
        contextlib.aclosing(files.read(file)) as parts,
    ):
        sink.watch(on_room=lambda: None, on_close=lambda: block.interrupt(ClientGone()))
        headers = {
            b"content-type": b"application/octet-stream",
            b"content-disposition": (content_disposition_header(True, file.filename) or "").encode(),
            b"cache-control": b"no-store",
            b"x-content-type-options": b"nosniff",
            # A reverse proxy that buffers would write the file to its disk, in clear.
            b"x-accel-buffering": b"no",
        }
        await sink.respond_in_parts(headers, file.bytes, parts)


@contextlib.asynccontextmanager
async def _holding(request: AsgiRequest, size: int) -> AsyncIterator[Interruptible]:
    with (
        Interruptible() as block,
        memory.Allotment(memory.account, request.holder, block.interrupt_soon) as allotment,
    ):
        allotment.stage = memory.Stage.RUNNING
        allotment.resize(size)
        yield block
