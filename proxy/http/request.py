"""An HTTP request as ASGI delivers it."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, Protocol
from urllib.parse import parse_qs

from accounts.callers import Caller
from llmflow.core.addresses import client_address, proxy_headers
from llmflow.core.config import Config
from llmflow.core.request_ids import new_request_id
from proxy.errors import ApiError, ClientGone, body_too_large
from proxy.http.body import ArrivingBody
from proxy.http.key_headers import find_secret
from proxy.limits import memory
from proxy.pipeline.interrupts import Interruptible

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Any], Awaitable[None]]

# The ASGI extension of a server that offers an `Arrival`, under the key "arrival".
ARRIVAL = "llmflow.arrival"
CONVERSATION_HEADERS = frozenset({b"x-conversation-id", b"x-claude-code-session-id", b"x-openwebui-chat-id"})


class Arrival(Protocol):
    """A request as the server sees it."""

    # Whether one `receive` will give all the rest of the body, without waiting.
    body_has_arrived: bool

    def count_against(self, holder: memory.Holder) -> None:
        """Says whose the connection and its buffers are."""

    async def wait_for_close(self) -> None:
        """Returns once nobody is listening. It reads none of the body."""


def arrival_of(scope: Scope) -> Arrival | None:
    extension = scope.get("extensions", {}).get(ARRIVAL)
    return extension["arrival"] if extension else None


class AsgiRequest:
    def __init__(self, scope: Scope, receive: Receive, config: Config) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.id, self.config, self._receive = new_request_id(), config, receive
        self.arrival = arrival_of(scope)
        self._headers: list[tuple[bytes, bytes]] = scope["headers"]
        self._query: bytes = scope.get("query_string", b"")
        peer, relayed = (scope.get("client") or [""])[0], proxy_headers(self._headers)
        self.client = client_address(peer, relayed, config.trusted_proxies)
        self.local_address: tuple[str, int] | None = scope.get("server")
        self.holder = memory.holder_at(self.client)
        if relayed and self.arrival:
            self.arrival.count_against(self.holder)

    def header(self, name: bytes, encoding: str = "latin-1") -> str:
        return b",".join([value for key, value in self._headers if key == name]).decode(encoding, "replace")

    def query(self, name: str) -> list[str]:
        return parse_qs(self._query.decode("latin-1")).get(name, [])

    @property
    def secret(self) -> str:
        return find_secret(self._headers)

    @property
    def tags(self) -> str:
        name = self.config.tags.header
        return self.header(name.lower().encode(), "utf-8") if name else ""

    @property
    def conversation_hint(self) -> str:
        for name, value in self._headers:
            # LibreChat sends a placeholder that it could not fill in as it is.
            if name in CONVERSATION_HEADERS and value and not value.startswith(b"{{"):
                return value.decode("latin-1")
        return ""

    @property
    def asks_for_websocket(self) -> bool:
        """A reverse proxy may have dropped `Upgrade`, but it passes the handshake's other headers on."""
        if self.method != "GET":
            return False
        return "websocket" in self.header(b"upgrade").lower() or bool(self.header(b"sec-websocket-key"))

    def belongs_to(self, caller: Caller) -> None:
        """From now on, what it holds counts against the caller's key and not its address."""
        self.holder = memory.holder_of(caller)
        if self.arrival:
            self.arrival.count_against(self.holder)

    async def read_body(self, max_bytes: int | None = None) -> bytes:
        """The body is in the account of memory while it arrives. After that, whoever keeps it counts it."""
        limits, encoding = self.config.limits, self.header(b"content-encoding")
        max_bytes = max_bytes or limits.max_body_bytes
        if self.arrival and self.arrival.body_has_arrived and not encoding:
            whole, _ = await self.next_piece()
            if len(whole) > max_bytes:
                raise body_too_large(max_bytes)
            return whole
        with (
            Interruptible() as block,
            memory.Allotment(memory.account, self.holder, block.interrupt_soon) as allotment,
        ):
            body = ArrivingBody(self.header(b"content-length"), encoding, max_bytes, allotment)
            try:
                async with asyncio.timeout(limits.read_timeout):
                    has_more = True
                    while has_more:
                        piece, has_more = await self.next_piece()
                        await body.add(piece)
                        del piece  # Or a paused upload would hold it twice.
            except TimeoutError:
                raise ApiError(408, "request_timeout", "The request did not arrive in time.") from None
            return body.whole()

    async def next_piece(self) -> tuple[bytes, bool]:
        """Of the body, and whether more follows. The caller bounds the size and the wait."""
        if (message := await self._receive())["type"] == "http.disconnect":
            raise ClientGone
        return message.get("body", b""), message.get("more_body", False)
