"""The two things that the pipeline is given besides a caller: a request, and a sink for its answer."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from proxy.endpoints import Endpoint
from proxy.errors import ApiError


@dataclass(slots=True, kw_only=True)
class Request:
    id: str
    endpoint: Endpoint
    read_body: Callable[[], Awaitable[bytes]]
    # On the gateway's clock.
    arrived_at: float
    # The tags that the client chose, separated by commas.
    tags: str = ""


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
