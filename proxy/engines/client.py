"""The connections to one server.

An engine needs little of HTTP: no cookies, redirects, proxies or compression. A general client has
them all, and costs about a third of a request's CPU time.
"""

import asyncio
import contextlib
import errno
import socket
import time
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import orjson

from llmflow.core.config.schema import Limits
from llmflow.core.config.values import Network
from llmflow.core.outbound import machine_trust
from llmflow.core.request_ids import new_request_id
from proxy.engines.addresses import Location, as_address, look_up, may_connect
from proxy.engines.connection import EngineConnection, Response

# Both engines close a connection that has been idle for 5 s.
KEEPALIVE_SECONDS = 4
# A longer page is cut short. llama.cpp's /props holds a whole chat template.
MAX_PAGE_BYTES = 1 << 20

# Out of descriptors, memory or local ports.
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EADDRNOTAVAIL)


class NotConnected(OSError):
    """The request cannot have reached the server."""


class OwnShortage(OSError):
    """The gateway lacks what a connection takes, which says nothing about the server."""


class EngineClient:
    """Each server has connections of its own, so one that hangs holds up no other.

    The dispatcher bounds the connections, by bounding the requests.
    """

    def __init__(self, base_url: str, limits: Limits, networks: tuple[Network, ...] | None = None) -> None:
        """With `networks`, it connects to no address outside them, whatever its host's name comes to mean."""
        self.base_url, self.location, self._networks = base_url, Location.of(base_url), networks
        url = urlsplit(base_url)
        self._tls = machine_trust() if url.scheme == "https" else None
        (self._host, self._port, self._root), self._authority = self.location, url.netloc
        # Where the last connection went.
        self.address = as_address(self._host)
        self._is_retired = False
        self._open: set[EngineConnection] = set()
        # Ordered as they became idle.
        self._idle: dict[EngineConnection, None] = {}
        self.set_limits(limits)

    def set_limits(self, limits: Limits) -> None:
        self._connect_timeout = limits.upstream_connect_timeout

    def set_networks(self, networks: tuple[Network, ...] | None) -> None:
        if networks != self._networks:
            self._networks = networks
            self.close()

    def retire(self) -> None:
        """For a server that has left. Its streams go on, but a joined one's address may soon be another's."""
        self._is_retired, self._networks = True, None if self._networks is None else ()
        self.close()

    def break_off_answers(self) -> None:
        for connection in list(self._open):
            # First, or an answer that has no stated length would pass for a whole one.
            if connection.response:
                connection.response.end_of_input(cleanly=False)
            connection.transport.abort()

    async def start(self, method: str, path: str, headers: dict[str, str], body: bytes = b"") -> Response:
        """Returns once the request is on its way. The caller must close the response.

        Nothing is escaped here: the path and the headers are the gateway's own, and hold no line break.
        """
        fields = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        length = f"content-length: {len(body)}\r\n" if body else ""
        head = f"{method} {self._root}{path} HTTP/1.1\r\nhost: {self._authority}\r\n{length}{fields}\r\n"
        connection = self._take_idle() or await self._connect()
        response = Response(connection, self._keep)
        if connection.transport.is_closing():
            # A server can hang up before this task has woken to its connection.
            response.end_of_input(cleanly=False)
        else:
            connection.transport.writelines([head.encode(), body])
        return response

    async def send(self, method: str, path: str, headers: dict[str, str], body: bytes = b"") -> Response:
        """Like `start`, but returns with the headers of the answer."""
        response = await self.start(method, path, headers, body)
        try:
            await response.wait_for_headers()
        except BaseException:
            response.close()
            raise
        return response

    async def fetch(
        self,
        path: str,
        key: str | None,
        body: object = None,
        *,
        method: str = "GET",
        content_type: str = "application/json",
        request_id: str = "",
        max_bytes: int = MAX_PAGE_BYTES,
    ) -> tuple[int, bytes]:
        """The gateway's own GET or, with a body, POST. Returns the status and the page.

        A body of bytes goes as it is, and any other as JSON.
        """
        page = bytearray()

        def append(piece: bytes) -> bool:
            page.extend(piece)
            return len(page) >= max_bytes

        headers = _credentials(key) | {
            "content-type": content_type,
            "x-request-id": request_id or f"probe_{new_request_id()}",
        }
        method, sent = (method, b"") if body is None else ("POST", _as_bytes(body))
        with contextlib.closing(await self.send(method, path, headers, sent)) as response:
            await response.pass_body_to(append)
        return response.status_code, bytes(page)

    async def ask(self, path: str, key: str | None, body: object = None, **options: Any) -> tuple[int, Any]:
        """Like `fetch`, but gives the page's JSON, or None."""
        status, page = await self.fetch(path, key, body, **options)
        try:
            return status, orjson.loads(page)
        except orjson.JSONDecodeError:
            return status, None

    def close(self) -> None:
        while self._idle:
            self._idle.popitem()[0].transport.abort()

    def _take_idle(self) -> EngineConnection | None:
        while self._idle:
            connection, _ = self._idle.popitem()
            is_recent = time.monotonic() - connection.idle_since < KEEPALIVE_SECONDS
            if is_recent and not connection.transport.is_closing():
                return connection
            connection.transport.abort()
        return None

    def _keep(self, connection: EngineConnection) -> None:
        # One that was made for other networks may lead outside these.
        if self._is_retired or connection.networks != self._networks:
            connection.transport.abort()
            return
        connection.idle_since = time.monotonic()
        self._idle[connection] = None

    async def _connect(self) -> EngineConnection:
        try:
            async with asyncio.timeout(self._connect_timeout):
                *others, last = await self._hosts(networks := self._networks)
                for host in others:
                    with contextlib.suppress(OSError):
                        return await self._connect_to(host, networks)
                return await self._connect_to(last, networks)
        except (OSError, UnicodeError) as error:
            if self._is_own_shortage(error):
                raise OwnShortage(f"the gateway is short of connections ({error})") from None
            raise NotConnected(str(error)) from error

    async def _hosts(self, networks: tuple[Network, ...] | None) -> list[str]:
        """Within networks these are addresses, since a second look-up of the name could give another."""
        if networks is None:
            return [self._host]
        if not (hosts := [str(each) for each in await look_up(self._host) if may_connect(each, networks)]):
            raise OSError("its address is outside join.networks")
        return hosts

    async def _connect_to(self, host: str, networks: tuple[Network, ...] | None) -> EngineConnection:
        protocol = partial(EngineConnection, on_lost=self._forget)
        transport, connection = await asyncio.get_running_loop().create_connection(
            protocol, host, self._port, ssl=self._tls, server_hostname=self._host if self._tls else None
        )
        connection.networks = networks
        if not transport.is_closing():
            self._open.add(connection)
        if peer := transport.get_extra_info("peername"):
            self.address = as_address(peer[0])
        return connection

    def _forget(self, connection: EngineConnection) -> None:
        self._open.discard(connection)
        self._idle.pop(connection, None)

    def _is_own_shortage(self, error: Exception) -> bool:
        number = getattr(error, "errno", None)
        # To an IPv6 address, this one also means that the machine has no IPv6.
        if number in _SHORTAGES and not (number == errno.EADDRNOTAVAIL and ":" in self._host):
            return True
        # A look-up of the name hides the cause, and so does a name with several addresses.
        try:
            socket.socket().close()
        except OSError:
            return True
        return False


@dataclass(frozen=True)
class UpstreamClient:
    """Sends one model's requests to one server."""

    name: str
    client: EngineClient
    key: str | None

    async def post(
        self, path: str, body: bytes, priority: int, request_id: str, content_type: str = "application/json"
    ) -> Response:
        """Returns before the headers, so that the body need not be kept while the engine works."""
        # Built from nothing: no header of the client's reaches an engine.
        headers = {
            "content-type": content_type,
            "x-vllm-priority": str(priority),
            "x-request-id": request_id,
        }
        return await self.client.start(
            "POST" if body else "GET", path, headers | _credentials(self.key), body
        )


def _as_bytes(body: object) -> bytes:
    return body if isinstance(body, bytes) else trimmed(orjson.dumps(body))


def _credentials(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


def trimmed(text: bytes) -> bytes:
    """What orjson writes keeps the room that it was written in, up to sixteen times its length."""
    return bytes(memoryview(text))
