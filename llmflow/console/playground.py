"""The playground's sink. It hands the pipeline's answer to Django as a stream of events."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Callable

import orjson

from accounts.callers import Caller
from llmflow.core.addresses import IPAddress, is_within
from llmflow.core.request_ids import new_request_id
from proxy import runtime
from proxy.endpoints import ENDPOINTS
from proxy.errors import ApiError, KeyRefused, network_not_allowed
from proxy.pipeline.request import Request

CHAT = ENDPOINTS["/v1/chat/completions"]
MAX_UNREAD_PIECES = 16
PROGRESS_SECONDS = 0.5

# The loop holds tasks weakly, and a request must write its record even after its reader has gone.
_running: set[asyncio.Task[None]] = set()


async def chat_as(caller: Caller, body: bytes, address: IPAddress | None) -> AsyncIterator[bytes]:
    """Until the answer or an error event begins, events give the request's ID and what it waits for."""
    sink = _PlaygroundSink(new_request_id())
    task = asyncio.create_task(_run(caller, body, address, sink), context=contextvars.Context())
    _running.add(task)
    task.add_done_callback(_running.discard)
    try:
        yield _progress(sink.request_id, is_queued=False)
        while piece := await sink.read():
            yield piece
    finally:
        sink.close()


async def _run(caller: Caller, body: bytes, address: IPAddress | None, sink: "_PlaygroundSink") -> None:
    async def read_body() -> bytes:
        return body

    gateway = runtime.gateway()
    async with gateway.pipeline.reporting_errors(sink.request_id, sink):
        if not is_within(address, gateway.config.routes.inference.allow):
            raise network_not_allowed()
        request = Request(
            id=sink.request_id, endpoint=CHAT, read_body=read_body, arrived_at=gateway.clock(), client=address
        )
        try:
            gateway.authenticator.let_in(caller, address)
        except KeyRefused as refusal:
            gateway.pipeline.record_refusal(refusal, request.id, CHAT.name)
            raise
        await gateway.pipeline.run(caller, request, sink)


def _progress(request_id: str, is_queued: bool) -> bytes:
    return b"data: %b\n\n" % orjson.dumps({"request_id": request_id, "is_queued": is_queued})


class _PlaygroundSink:
    def __init__(self, request_id: str) -> None:
        self.request_id = request_id
        self.headers: dict[bytes, bytes] = {}
        # An empty piece marks the end.
        self._pieces: asyncio.Queue[bytes] = asyncio.Queue()
        self._has_begun = False
        self._on_room: Callable[[], None] = lambda: None
        self._closed = asyncio.get_running_loop().create_future()

    def watch(self, on_room: Callable[[], None], on_close: Callable[[], None]) -> None:
        self._on_room = on_room
        self._closed.add_done_callback(lambda closed: on_close())

    def write(self, events: bytes) -> bool:
        self._has_begun = True
        self._pieces.put_nowait(events)
        return self._pieces.qsize() < MAX_UNREAD_PIECES

    async def finish(self, last: bytes, *, streamed: bool) -> None:
        self.write(last if streamed else b"data: %b\n\n" % last)
        self.write(b"")

    async def fail(self, error: ApiError) -> None:
        self.write(CHAT.error_format.error_event(error))
        self.write(b"")

    async def read(self) -> bytes:
        if self._pieces.empty():
            self._on_room()
        try:
            async with asyncio.timeout(None if self._has_begun else PROGRESS_SECONDS):
                return await self._pieces.get()
        except TimeoutError:
            # The pipeline sets this header when the request is given a slot.
            return _progress(self.request_id, is_queued=b"x-llmflow-borrowed" not in self.headers)

    def close(self) -> None:
        self._closed.set_result(None)
