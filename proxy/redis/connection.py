"""One connection to Redis, which carries all of a replica's steps and all the events published to it.

A step is one function of the Lua script. Steps run in the order in which they were posted, and an answer
comes after the events that preceded it. What is posted in one turn of the event loop travels as one call.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import hiredis
import orjson
import redis

DEADLINE_SECONDS = 2.0
DEADLINE_CHECKS = 8

_LUA = Path(__file__).parent / "lua"
SCRIPT = "\n".join(
    (_LUA / f"{name}.lua").read_text() for name in ("prelude", "leases", "budgets", "rates", "slots", "main")
)
PROBE = (_LUA / "probe.lua").read_text()

# Is given the step's result, or None if the connection ended first.
OnAnswer = Callable[[Any], None]


def channels_of(options: dict[str, Any]) -> str:
    """The prefix of our channels. Redis shares channels between databases, so it names the database."""
    return f"llmflow:{options.get('db', 0)}:"


class ScriptConnection(asyncio.Protocol):
    """redis-py connects and signs in. After that the socket is ours, so that a message wakes no task."""

    def __init__(
        self, options: dict[str, Any], replica: str, session: int, on_event: Callable[[str, Any], None]
    ) -> None:
        options = options | {"protocol": 3, "socket_timeout": None}
        self._redis = options.pop("connection_class")(**options)
        self._channels, self._replica, self._session = channels_of(options), replica, session
        self._on_event = on_event
        self._steps: list[bytes] = []
        self._unsent: list[OnAnswer | None] = []
        self._unanswered: deque[list[OnAnswer | None]] = deque()
        self._reader = hiredis.Reader(replyError=redis.ResponseError)
        self._silent_checks = 0

    async def open(self) -> None:
        async with asyncio.timeout(DEADLINE_SECONDS):
            digest = await self._call("SCRIPT", "LOAD", SCRIPT)
        self._head = ("EVALSHA", digest, 0, self._channels, self._replica, self._session)
        self._failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._transport: asyncio.Transport = self._redis._writer.transport
        self._transport.set_protocol(self)
        self._write("SUBSCRIBE", self._channels + self._replica)

    async def probe(self, installation: str) -> bool:
        """Tries every command of the script, without `open`. Says whether another installation is here."""
        async with asyncio.timeout(DEADLINE_SECONDS):
            digest = await self._call("SCRIPT", "LOAD", PROBE)
            is_taken = await self._call("EVALSHA", digest, 0, self._channels, self._replica, installation)
            await self._call("SUBSCRIBE", self._channels + self._replica)
        return bool(is_taken)

    async def _call(self, *command: object) -> Any:
        await self._redis.send_command(*command)
        return await self._redis.read_response(push_request=True)

    def post(self, step: tuple[Any, ...], on_answer: OnAnswer | None) -> None:
        if not self._steps:
            asyncio.get_running_loop().call_soon(self._send)
        self._steps.append(orjson.dumps(step))
        self._unsent.append(on_answer)

    async def run(self, *watches: Coroutine[Any, Any, None]) -> None:
        """Runs until the connection or one of the watches fails, and raises the cause."""
        loops = list(map(asyncio.create_task, (self._watch(), *watches)))
        try:
            await next(asyncio.as_completed(loops))
        finally:
            for loop in loops:
                loop.cancel()
            await asyncio.gather(*loops, return_exceptions=True)

    async def close(self) -> None:
        if self._redis.is_connected:
            self._redis._writer.transport.abort()
        for call in (*self._unanswered, self._unsent):
            for on_answer in filter(None, call):
                on_answer(None)
        await self._redis.disconnect(nowait=True)

    def data_received(self, data: bytes) -> None:
        try:
            self._reader.feed(data)
            while not self._failure.done() and (received := self._reader.gets()) is not False:
                self._receive(received)
        except Exception as error:
            self._fail(error)

    def connection_lost(self, error: Exception | None) -> None:
        self._fail(redis.ConnectionError())

    def _fail(self, error: Exception) -> None:
        if not self._failure.done():
            self._failure.set_result(error)

    def _send(self) -> None:
        if not self._transport.is_closing():
            self._unanswered.append(self._unsent)
            steps, self._steps, self._unsent = self._steps, [], []
            self._write(*self._head, *steps)

    def _write(self, *command: str | int | bytes) -> None:
        self._transport.write(hiredis.pack_command(command))  # type: ignore[arg-type]  # Its stub takes one.

    def _receive(self, received: Any) -> None:
        if isinstance(received, Exception):
            raise received
        if not isinstance(received, list):
            events, results = orjson.loads(received)
            self._pass_on(events)
            self._answer(results)
        elif received[0] == b"message":
            self._pass_on(orjson.loads(received[2]))

    def _pass_on(self, events: list[Any]) -> None:
        for topic, event in events:
            self._on_event(topic, event)

    def _answer(self, results: list[Any]) -> None:
        self._silent_checks = 0
        call = self._unanswered[0]
        for place, result in enumerate(results):
            # One at a time, so that `close` finds the rest if this one raises.
            on_answer, call[place] = call[place], None
            if on_answer:
                on_answer(result)
        self._unanswered.popleft()

    async def _watch(self) -> None:
        """Counts checks and not seconds, so that a pause of this process is not blamed on Redis."""
        while self._silent_checks < DEADLINE_CHECKS:
            await asyncio.wait([self._failure], timeout=DEADLINE_SECONDS / DEADLINE_CHECKS)
            if self._failure.done():
                raise self._failure.result()
            self._silent_checks += bool(self._unanswered)
        raise TimeoutError
