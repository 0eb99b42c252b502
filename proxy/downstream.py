"""The client's side of a stream. It outlasts an attempt, so that heartbeats go on during a retry's wait."""

import asyncio
from collections.abc import Callable
from typing import Self

from proxy.exchange import Exchange
from proxy.interrupts import Silence


class Downstream:
    def __init__(self, exchange: Exchange, before_answer: Callable[[], None]) -> None:
        self._exchange, self._before_answer = exchange, before_answer
        self._silence: Silence | None = None
        self._beating: asyncio.Task[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._silence:
            self._silence.__exit__()
        if self._beating:
            self._beating.cancel()

    def keep_alive(self) -> None:
        """Keeps the proxies between the client and the gateway from closing a silent stream.

        A heartbeat commits the status to 200, so call this only once an engine has accepted the request.
        """
        self._silence = self._silence or Silence(self._exchange.config.limits.heartbeat, self._beat)

    async def send(self, events: list[bytes]) -> None:
        if events:
            if not self._exchange.answered:
                self._before_answer()
            if self._silence:
                self._silence.touch()
            await self._exchange.stream(b"\n\n".join(events) + b"\n\n")

    def _beat(self) -> None:
        if self._beating is None or self._beating.done():
            self._beating = asyncio.create_task(self._exchange.heartbeat())
