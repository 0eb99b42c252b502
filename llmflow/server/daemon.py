"""Runs one process: starts it, serves, reloads, drains and stops."""

import asyncio
import gc
import logging
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from twisted.logger import LogLevel, formatEvent, globalLogPublisher

from llmflow.core import allocator, config
from llmflow.core.jobs import Job, JobRunner
from llmflow.server import heap
from llmflow.server.connection import ClientConnection
from llmflow.server.loop import Server, reactor
from llmflow.server.open_connections import OpenConnections
from llmflow.server.reload_signal import handle_reloads
from llmflow.server.transport import EagerTransport
from llmflow.server.websocket import MAX_MESSAGE_BYTES, WebSocket

logger = logging.getLogger(__name__)

# One pass over all deadlines costs less than a timer for each phase of each request.
SWEEP_SECONDS = 0.25
ACCEPTS_AT_ONCE = 16
# After the grace period: how long cancelled requests get to write their records and last words.
CLOSING_SECONDS = 5


class Hooks(NamedTuple):
    """Daphne sends no lifespan events, so the application is started and stopped through these."""

    start: Callable[[], Awaitable[object]]
    ready: Callable[[], object]
    reload: Callable[[], Awaitable[object]]
    stop: Callable[[], Awaitable[object]]
    # Called as the grace period begins.
    drain: Callable[[], object] = lambda: None
    # Whether work that has no connection needs the grace period too.
    is_busy: Callable[[], bool] = lambda: False


def run(application: Any, listener: socket.socket, hooks: Hooks) -> None:
    """Serves on `listener` until SIGTERM or SIGINT. A second signal cuts the grace period short."""
    allocator.tune()
    # Twisted's timers would follow the wall clock, and stand still for as long as that had stepped back.
    reactor.seconds = time.monotonic
    server = GatewayServer(application, listener, hooks)
    server.run()
    server.task.result()


class GatewayServer(Server):
    def __init__(self, application: Any, listener: socket.socket, hooks: Hooks) -> None:
        super().__init__(
            application, ["unused"], signal_handlers=False, ready_callable=self._begin, server_name="llmflow"
        )
        # Daphne insists on an endpoint, but would listen on it before the gateway is ready.
        self.endpoints: list[str] = []
        self.open_connections = OpenConnections()
        self._listener, self._hooks = listener, hooks
        self._told_to_stop = asyncio.Event()

    def _begin(self) -> None:
        self.http_factory.buildProtocol = lambda address: ClientConnection(
            self.http_factory, self.open_connections
        )
        self.ws_factory.protocol = WebSocket
        self.ws_factory.setProtocolOptions(
            maxMessagePayloadSize=MAX_MESSAGE_BYTES, maxFramePayloadSize=MAX_MESSAGE_BYTES
        )
        # Twisted formats an access line for every request even when its log goes nowhere.
        self.http_factory.log = lambda request: None
        globalLogPublisher.addObserver(_log_twisted_error)  # type: ignore[arg-type]
        self.task = asyncio.get_event_loop().create_task(self._serve())
        self.task.add_done_callback(lambda task: self.stop())

    async def _serve(self) -> None:
        loop = asyncio.get_running_loop()
        jobs, reload = JobRunner(), Job("reload", self._hooks.reload, None)
        handle_reloads(reload.wake)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._told_to_stop.set)
        await self._hooks.start()
        _shorten_loop_stalls()
        jobs.start(
            reload, Job("close-overdue-connections", self.open_connections.enforce_deadlines, SWEEP_SECONDS)
        )
        jobs.start(heap.job(is_idle=lambda: not self.open_connections.tasks))
        port = self._listen()
        self._hooks.ready()
        await self._told_to_stop.wait()
        await self._drain()
        port.stopListening()
        await jobs.stop()
        await self._hooks.stop()

    def _listen(self) -> Any:
        with self._listener as listener:
            listener.setblocking(False)
            port = reactor.adoptStreamPort(listener.fileno(), listener.family, self.http_factory)
        port.transport, accept = EagerTransport, port.doRead

        def accept_a_few() -> None:
            # Twisted would take hundreds in one round of the loop, while every stream waited.
            port.numberAccepts = ACCEPTS_AT_ONCE
            accept()

        port.doRead = accept_a_few
        return port

    async def _drain(self) -> None:
        """The port stays open meanwhile, so that /healthz and new requests are told 503."""
        grace = config.current().shutdown_grace
        logger.info("stopping; running requests have %g s to finish", grace)
        self._hooks.drain()
        self.open_connections.drain()
        await self._wait_while(lambda: self.open_connections.are_busy or self._hooks.is_busy(), grace)
        if tasks := self._running_tasks():
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=CLOSING_SECONDS)
            await self._wait_while(lambda: self.open_connections.are_busy, 1)

    async def _wait_while(self, is_busy: Callable[[], bool], seconds: float) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        self._told_to_stop.clear()
        while is_busy() and loop.time() < deadline and not self._told_to_stop.is_set():
            await asyncio.sleep(0.02)

    def _running_tasks(self) -> list[asyncio.Task[None]]:
        websockets = [details.get("application_instance") for details in self.connections.values()]
        return [task for task in (*self.open_connections.tasks, *websockets) if task and not task.done()]

    def kill_all_applications(self) -> None:
        """Daphne would cancel every request here. `_drain` has already ended them."""


def _shorten_loop_stalls() -> None:
    """Whatever stops the event loop stops every stream."""
    # A thread that stores records or renders a page would keep the interpreter for 5 ms at a time.
    sys.setswitchinterval(0.0002)
    # Full collections are made rare, and spared all that start-up loaded.
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000, 20, 50)


def _log_twisted_error(event: dict[str, Any]) -> None:
    """Daphne discards Twisted's log, errors and all."""
    if event["log_level"] in (LogLevel.error, LogLevel.critical):
        failure = event.get("log_failure")
        logger.error(
            "%s", formatEvent(event) or "the server failed", exc_info=failure.value if failure else None
        )
