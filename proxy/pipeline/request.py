"""The two things that the pipeline is given besides a caller: a request, and a sink for its answer."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Protocol

from llmflow.core.addresses import IPAddress
from proxy.endpoints import Endpoint
from proxy.errors import ApiError
from proxy.limits import memory
from proxy.pipeline.batch_line import BatchLine


@dataclass(slots=True, kw_only=True)
class Request:
    id: str
    endpoint: Endpoint
    read_body: Callable[[], Awaitable[bytes]]
    # On the gateway's clock.
    arrived_at: float
    # The tags that the client chose, separated by commas.
    tags: str = ""
    # The model that the base URL names, if it names one.
    url_model: str = ""
    # What a header calls its conversation, if one does.
    conversation_hint: str = ""
    # Set for a form, which cannot be read without its boundary.
    content_type: str = ""
    # Where it came from, for the caller's allowlists.
    client: IPAddress | None = None
    # For its body and its answer. The pipeline says whose it is, and gives it back.
    allotment: memory.Allotment = field(
        default_factory=lambda: memory.Allotment(memory.account, memory.holder_at(None))
    )
    line: BatchLine | None = None
    _body_bytes: int = 0

    def hold_body(self, size: int) -> None:
        """Like `hold_answer`, this raises a refusal if the account of memory has no room."""
        self._body_bytes, self.allotment.stage = size, memory.Stage.WAITING
        self.allotment.resize(size)

    def hold_answer(self, size: int, stage: memory.Stage = memory.Stage.RUNNING) -> None:
        """Takes the size of all that is now kept of the answer, which is 0 as an attempt begins."""
        self.allotment.stage = stage
        self.allotment.resize(self._body_bytes + size)


class Sink(Protocol):
    """Gets any number of writes, and then one `finish` or `fail`."""

    # The pipeline adds what a client may want to know, such as its rate limits and its time in the queue.
    headers: dict[bytes, bytes]

    def watch(self, on_room: Callable[[], None], on_close: Callable[[], None]) -> None:
        """Names what to call when it has room, even if it was not full, and when its reader has left."""

    def write(self, events: bytes) -> bool:
        """Takes part of a stream without waiting. False means that it is full, until `on_room`."""

    async def finish(self, last: bytes, *, streamed: bool) -> None:
        """Takes a whole plain answer, or the closing event of a stream."""

    async def fail(self, error: ApiError) -> None: ...
