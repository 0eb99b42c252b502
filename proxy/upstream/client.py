"""The connections to one server.

An engine needs little of HTTP: no cookies, redirects, proxies or compression. A general client has
them all, and costs about a third of a request's CPU time.
"""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from urllib.parse import urlsplit

from llmflow.core.config.schema import Limits
from llmflow.core.outbound import machine_trust
from proxy.upstream.connection import Connection, Response

# Both engines close a connection that has been idle for 5 s.
KEEPALIVE_SECONDS = 4
# Of a page that the gateway reads for itself. llama.cpp's /props holds a whole chat template.
MAX_PAGE_BYTES = 1 << 20
TRANSPORT_ERRORS = (OSError,)


class NotConnected(OSError):
    """The request cannot have reached the server."""


class EngineClient:
    """Each server has a pool of its own, so one that hangs holds up no other.

    The dispatcher bounds the connections, by bounding the requests.
    """

    def __init__(self, base_url: str, limits: Limits) -> None:
        self.base_url = base_url
        url = urlsplit(base_url)
        self._tls = machine_trust() if url.scheme == "https" else None
        self._host, self._port = url.hostname or "", url.port or (443 if self._tls else 80)
        self._authority, self._root = url.netloc, url.path
        # Ordered as they became idle.
        self._idle: dict[Connection, None] = {}
        self.set_limits(limits)

    def set_limits(self, limits: Limits) -> None:
        self._connect_timeout = limits.upstream_connect_timeout

    async def send(self, method: str, path: str, headers: dict[str, str], body: bytes = b"") -> Response:
        """Returns with the headers of the answer, which the caller must close.

        Nothing is escaped here: the path and the headers are the gateway's own, and hold no line break.
        """
        fields = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        length = f"content-length: {len(body)}\r\n" if body else ""
        head = f"{method} {self._root}{path} HTTP/1.1\r\nhost: {self._authority}\r\n{length}{fields}\r\n"
        connection = self._take_idle() or await self._connect()
        connection.transport.writelines([head.encode(), body])
        response = Response(connection, self._keep)
        try:
            await response.wait_for_headers()
        except BaseException:
            response.close()
            raise
        return response

    async def close(self) -> None:
        while self._idle:
            self._idle.popitem()[0].transport.abort()

    def _take_idle(self) -> Connection | None:
        while self._idle:
            connection, _ = self._idle.popitem()
            is_recent = time.monotonic() - connection.idle_since < KEEPALIVE_SECONDS
            if is_recent and not connection.transport.is_closing():
                return connection
            connection.transport.abort()
        return None

    def _keep(self, connection: Connection) -> None:
        connection.idle_since = time.monotonic()
        self._idle[connection] = None

    async def _connect(self) -> Connection:
        def protocol() -> Connection:
            return Connection(on_lost=lambda connection: self._idle.pop(connection, None))

        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(self._connect_timeout):
                return (await loop.create_connection(protocol, self._host, self._port, ssl=self._tls))[1]
        except (OSError, UnicodeError) as error:
            raise NotConnected(str(error)) from error


@dataclass(frozen=True)
class Target:
    """One model's way to one server."""

    name: str
    client: EngineClient
    key: str | None

    @property
    def credentials(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.key}"} if self.key else {}

    async def post(self, path: str, body: bytes, priority: int, request_id: str) -> Response:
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
        with contextlib.closing(await self.client.send("GET", path, self.credentials)) as response:
            while len(page) < MAX_PAGE_BYTES and (chunk := await response.read()):
                page += chunk
        return page
