"""The connections to one server.

The transport is called directly. An `httpx.AsyncClient` would add what is unwanted here (cookies,
redirects, proxies from the environment, decompression), and much of a request's cost.
"""

import contextlib
import ssl
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from functools import cache
from typing import cast

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport

from llmflow.config.schema import Limits

# Both engines close a connection that has been idle for 5 s.
KEEPALIVE_SECONDS = 4
# Of a page that the gateway reads for itself. llama.cpp's /props holds a whole chat template.
MAX_PAGE_BYTES = 1 << 20
TRANSPORT_ERRORS = (httpx.TransportError, aiohttp.ClientError, OSError)


@cache
def _system_trust() -> ssl.SSLContext:
    return ssl.create_default_context()


class EngineClient:
    """Each server has a pool of its own, so one that hangs holds up no other."""

    def __init__(self, base_url: str, limits: Limits) -> None:
        self.base_url = base_url
        self._urls: dict[str, httpx.URL] = {}
        self.set_limits(limits)
        # The dispatcher bounds the connections, by bounding the requests.
        pool = httpx.Limits(max_connections=None, keepalive_expiry=KEEPALIVE_SECONDS)
        self._transport = AiohttpTransport(verify=_system_trust(), limits=pool)

    def set_limits(self, limits: Limits) -> None:
        self._extensions = {"timeout": {"connect": limits.upstream_connect_timeout}}

    async def send(
        self, method: str, path: str, headers: dict[str, str], body: bytes = b""
    ) -> httpx.Response:
        if (url := self._urls.get(path)) is None:
            url = self._urls[path] = httpx.URL(self.base_url + path)
        request = httpx.Request(method, url, headers=headers, content=body, extensions=self._extensions)
        return await self._transport.handle_async_request(request)

    async def close(self) -> None:
        await self._transport.aclose()


@dataclass(frozen=True)
class Target:
    """One model's way to one server."""

    name: str
    client: EngineClient
    key: str | None

    @property
    def credentials(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.key}"} if self.key else {}

    async def post(self, path: str, body: bytes, priority: int, request_id: str) -> httpx.Response:
        # Built from nothing: no header of the client's reaches an engine.
        headers = {
            "content-type": "application/json",
            "x-vllm-priority": str(priority),
            "x-request-id": request_id,
        }
        return await self.client.send("POST", path, headers | self.credentials, body)

    async def get(self, path: str) -> bytes:
        """The page's body, cut short if it is too long."""
        page = b""
        response = await self.client.send("GET", path, self.credentials)
        async with contextlib.aclosing(response), contextlib.aclosing(chunks_of(response)) as chunks:
            while len(page) < MAX_PAGE_BYTES and (chunk := await anext(chunks, b"")):
                page += chunk
        return page


def has_connected(error: Exception) -> bool:
    """Whether the request may have reached the server before this error. httpx's own classes do not say."""
    return not isinstance(error.__cause__, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)


def chunks_of(response: httpx.Response) -> AsyncGenerator[bytes, None]:
    return cast(AsyncGenerator[bytes, None], aiter(cast(httpx.AsyncByteStream, response.stream)))
