"""One server's health, and how many slots it has."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

import orjson

from fairshare.servers import ServerState
from llmflow.core.config.schema import Health
from llmflow.core.config.schema.cluster import MAX_SLOTS
from proxy.engines.breaker import Breaker, State
from proxy.engines.catalogue import ServerEntry
from proxy.engines.client import EngineClient

logger = logging.getLogger(__name__)

_STATES = {State.CLOSED: ServerState.UP, State.TRIAL: ServerState.TRIAL, State.OPEN: ServerState.DOWN}


class Server:
    def __init__(
        self, client: EngineClient, entry: ServerEntry, health: Health, clock: Callable[[], float]
    ) -> None:
        self.client, self._clock = client, clock
        self.base_url = client.base_url
        # The API key of one of its upstreams, for the gateway's own questions.
        self.key: str | None = None
        self.breaker = Breaker(health)
        self._reported = self.breaker.state
        self.max_active: int | None = None
        self._was_asked_for_slots = False
        self.on_change: Callable[[Server], None] = lambda server: None
        self.configure(entry, health)

    def configure(self, entry: ServerEntry, health: Health) -> None:
        model, first = entry.uses[0]
        # For people only, since a reload may change it. An upstream's name is unique only within its model.
        self.name, self.upstream, self.pool = f"{model.name}/{first.name}", first.name, entry.pool
        self.draining = entry.drain
        self._reports_slots = entry.max_active is None and entry.engine == "llamacpp"
        if not self._reports_slots:
            self.max_active = entry.max_active
        self._health = health
        self.breaker.configure(health)

    @property
    def state(self) -> ServerState:
        state = ServerState.DOWN if self.draining else _STATES[self.breaker.state]
        # Until its slots are counted it has no limit, so a reload that adds it would send it the whole queue.
        is_unmeasured = self._reports_slots and not (self.max_active or self._was_asked_for_slots)
        return ServerState.TRIAL if is_unmeasured and state is ServerState.UP else state

    def request_succeeded(self, *, was_trial: bool) -> None:
        self.breaker.request_succeeded(was_trial=was_trial)
        self._report()

    def request_failed(self) -> None:
        self.breaker.request_failed(self._clock())
        self._report()

    async def check(self) -> None:
        if await self._is_healthy():
            # At every check, since it may have restarted with another number of slots.
            await self.count_slots()
            self.breaker.check_passed(self._clock())
        else:
            self.breaker.check_failed()
        self._report()

    async def count_slots(self) -> None:
        if not self._reports_slots:
            return
        with contextlib.suppress(OSError, orjson.JSONDecodeError):
            async with asyncio.timeout(self._health.timeout):
                props = orjson.loads(await self.client.get("/props", self.key))
            slots = props.get("total_slots") if isinstance(props, dict) else None
            if type(slots) is int and 0 < slots <= MAX_SLOTS:
                self.max_active = slots
        self._was_asked_for_slots = True
        self.on_change(self)

    async def _is_healthy(self) -> bool:
        try:
            async with asyncio.timeout(self._health.timeout):
                response = await self.client.send("GET", self._health.path, {})
                response.close()
        except OSError:
            return False
        return response.is_success

    def _report(self) -> None:
        if self.breaker.state is not self._reported:
            logger.warning(
                "the breaker of %s went from %s to %s", self.name, self._reported, self.breaker.state
            )
            self._reported = self.breaker.state
            self.on_change(self)
