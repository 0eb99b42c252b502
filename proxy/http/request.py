"""An HTTP request as ASGI delivers it."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from accounts import credentials
from llmflow.core.addresses import client_address, proxy_headers
from llmflow.core.config import Config
from llmflow.core.request_ids import new_request_id
from proxy.errors import ApiError, ClientGone, body_too_large

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Any], Awaitable[None]]

# The ASGI extension of a server that calls the application only once it has the whole body.
BODY_HAS_ARRIVED = "llmflow.body_has_arrived"


class AsgiRequest:
    def __init__(self, scope: Scope, receive: Receive, config: Config) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.id, self.config, self._receive = new_request_id(), config, receive
        self._body_has_arrived = BODY_HAS_ARRIVED in scope.get("extensions", ())
        self._headers: list[tuple[bytes, bytes]] = scope["headers"]
        peer = (scope.get("client") or [""])[0]
        self.client = client_address(peer, proxy_headers(self._headers), config.trusted_proxies)

    def header(self, name: bytes, encoding: str = "latin-1") -> str:
        return b",".join([value for key, value in self._headers if key == name]).decode(encoding, "replace")

    @property
    def secret(self) -> str:
        return credentials.bearer_token(self.header(b"authorization")) or self.header(b"x-api-key")

    @property
    def tags(self) -> str:
        name = self.config.tags.header
        return self.header(name.lower().encode(), "utf-8") if name else ""

    async def read_body(self) -> bytes:
        limits = self.config.limits
        try:
            async with asyncio.timeout(None if self._body_has_arrived else limits.read_timeout):
                return await self._read_pieces(limits.max_body_bytes)
        except TimeoutError:
            raise ApiError(408, "request_timeout", "The request did not arrive in time.") from None

    async def _read_pieces(self, limit: int) -> bytes:
        pieces, size = [], 0
        while True:
            if (message := await self._receive())["type"] == "http.disconnect":
                raise ClientGone
            pieces.append(message.get("body", b""))
            if (size := size + len(pieces[-1])) > limit:
                raise body_too_large(limit)
            if not message.get("more_body"):
                return b"".join(pieces)
