"""An engine's server: whether it is well, and how much it can run."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

import orjson

from fairshare.scheduler import ServerState
from llmflow.core.config import Config
from llmflow.core.config.schema.cluster import MAX_SLOTS
from proxy.scheduling.breaker import Breaker, State
from proxy.upstream.client import TRANSPORT_ERRORS, EngineClient, Target

logger = logging.getLogger(__name__)

_STATES = {State.CLOSED: ServerState.UP, State.TRIAL: ServerState.TRIAL, State.OPEN: ServerState.DOWN}


class Server:
    def __init__(self, client: EngineClient, config: Config, clock: Callable[[], float]) -> None:
        self.client, self._clock = client, clock
        self.base_url = client.base_url
        self.breaker = Breaker(config.health)
        self._reported = self.breaker.state
        self.max_active: int | None = None
        self._was_asked = False
        self.on_change: Callable[[Server], None] = lambda server: None
        self.configure(config)

    def configure(self, config: Config) -> None:
        uses, stated = config.servers[self.base_url], config.max_active(self.base_url)
        model, first = uses[0]
        # For people only, since a reload may change it. An upstream's name is unique only within its model.
        self.name, self.upstream, self.pool = f"{model.name}/{first.name}", first.name, model.pool
        self.draining = any(upstream.drain for _, upstream in uses)
        self.tells_its_slots = stated is None and model.engine == "llamacpp"
        if not self.tells_its_slots:
            self.max_active = stated
        # The way to ask for the number of slots, which takes a key.
        self.asks_through: Target | None = None
        self._health = config.health
        self.breaker.configure(config.health)

    @property
    def state(self) -> ServerState:
        state = ServerState.DOWN if self.draining else _STATES[self.breaker.state]
        # Until it has been asked it has no limit, and a reload that adds it would give it the whole queue.
        is_unmeasured = self.tells_its_slots and not (self.max_active or self._was_asked)
        return ServerState.TRIAL if is_unmeasured and state is ServerState.UP else state

    def request_succeeded(self, *, was_trial: bool) -> None:
        self.breaker.request_succeeded(was_trial=was_trial)
        self._report()

    def request_failed(self) -> None:
        self.breaker.request_failed(self._clock())
        self._report()

    async def watch(self) -> None:
        while True:
            await self.check()
            await asyncio.sleep(self._health.interval)

    async def check(self) -> None:
        if await self._probe():
            # Every time, since it may have restarted with another number between two checks.
            await self.count_slots()
            self.breaker.check_passed(self._clock())
        else:
            self.breaker.check_failed()
        self._report()

    async def count_slots(self) -> None:
        if not self.asks_through:
            return
        with contextlib.suppress(*TRANSPORT_ERRORS, orjson.JSONDecodeError):
            async with asyncio.timeout(self._health.timeout):
                props = orjson.loads(await self.asks_through.get("/props"))
            slots = props.get("total_slots") if isinstance(props, dict) else None
            if type(slots) is int and 0 < slots <= MAX_SLOTS:
                self.max_active = slots
        self._was_asked = True
        self.on_change(self)

    async def _probe(self) -> bool:
        try:
            async with asyncio.timeout(self._health.timeout):
                response = await self.client.send("GET", self._health.path, {})
                response.close()
        except TRANSPORT_ERRORS:
            return False
        return response.is_success

    def _report(self) -> None:
        if self.breaker.state is not self._reported:
            logger.warning(
                "the breaker of %s went from %s to %s", self.name, self._reported, self.breaker.state
            )
            self._reported = self.breaker.state
            self.on_change(self)
