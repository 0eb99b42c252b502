"""The server's life: start, serve, drain, stop."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from daphne.server import Server  # isort: skip - it must install the reactor before Twisted does.
from twisted.internet import reactor
from twisted.logger import LogLevel, formatEvent, globalLogPublisher

from llmflow import config
from llmflow.config.values import Address
from llmflow.server.connection import Connection, Connections
from llmflow.server.request import Request
from llmflow.server.transport import EagerTransport

logger = logging.getLogger(__name__)

Hook = Callable[[], Awaitable[object]]

SWEEP_SECONDS = 0.25
# After the grace period: how long cancelled requests get to write their records and last words.
CLOSING_SECONDS = 5


def run(application: Any, listener: socket.socket, *, on_start: Hook, on_stop: Hook) -> None:
    """Serves on `listener` until SIGTERM or SIGINT. A second signal cuts the grace period short."""
    server = GatewayServer(application, listener, on_start, on_stop)
    server.run()
    server.life.result()


class GatewayServer(Server):
    def __init__(self, application: Any, listener: socket.socket, on_start: Hook, on_stop: Hook) -> None:
        super().__init__(
            application,
            endpoints=["unused"],
            signal_handlers=False,
            ready_callable=self._begin,
            server_name="llmflow",
        )
        # Daphne insists on an endpoint, but would listen on it before the gateway is ready.
        self.endpoints: list[str] = []
        self.open_connections = Connections()
        self._listener, self._on_start, self._on_stop = listener, on_start, on_stop
        self._signalled = asyncio.Event()

    def _begin(self) -> None:
        self.http_factory.buildProtocol = lambda address: Connection(self.http_factory, self.open_connections)
        # Twisted formats an access line for every request even when its log goes nowhere.
        self.http_factory.log = lambda request: None
        globalLogPublisher.addObserver(_log_twisted_error)  # type: ignore[arg-type]
        self.life = asyncio.get_event_loop().create_task(self._live())
        self.life.add_done_callback(lambda task: self.stop())

    async def _live(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._signalled.set)
        await self._on_start()
        _quieten_collector()
        sweeper = asyncio.create_task(self._sweep())
        port = self._listen()
        await self._signalled.wait()
        self._signalled.clear()
        port.stopListening()
        await self._drain()
        sweeper.cancel()
        await self._on_stop()

    def _listen(self) -> Any:
        address = Address(*self._listener.getsockname()[:2])
        with self._listener as listener:
            listener.setblocking(False)
            port = reactor.adoptStreamPort(listener.fileno(), listener.family, self.http_factory)
        port.transport = EagerTransport
        logger.info("listening on http://%s", address)
        return port

    async def _sweep(self) -> None:
        """One pass over all deadlines costs less than a timer for each phase of each request."""
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            self.open_connections.enforce_deadlines()

    async def _drain(self) -> None:
        grace = config.current().shutdown_grace
        logger.info("stopping; running requests have %g s to finish", grace)
        await self._wait_for_connections(grace)
        self._signalled.clear()
        if tasks := self._running_tasks():
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=CLOSING_SECONDS)
            await self._wait_for_connections(1)

    async def _wait_for_connections(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        while self.open_connections.close_idle() and loop.time() < deadline and not self._signalled.is_set():
            await asyncio.sleep(0.02)

    def _running_tasks(self) -> list[asyncio.Task[None]]:
        tasks = (details.get("application_instance") for details in self.connections.values())
        return [task for task in tasks if task and not task.done()]

    def kill_all_applications(self) -> None:
        """`_drain` has done this, and more gently."""

    async def handle_reply(self, protocol: Any, message: dict[str, Any]) -> None:
        if not isinstance(protocol, Request):
            await super().handle_reply(protocol, message)
            return
        protocol.handle_reply(message)
        # Back-pressure: the application waits here for as long as the client is not reading.
        if message.get("more_body") and (connection := getattr(protocol, "channel", None)):
            await connection.writable.wait()


def _quieten_collector() -> None:
    """A full collection stops every stream. Make it rare, and spare it all that start-up loaded."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000, 20, 50)


def _log_twisted_error(event: dict[str, Any]) -> None:
    """Daphne discards Twisted's log, errors and all."""
    if event["log_level"] in (LogLevel.error, LogLevel.critical):
        failure = event.get("log_failure")
        logger.error("%s", formatEvent(event), exc_info=failure.value if failure else None)
