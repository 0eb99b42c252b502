"""One server: whether it is healthy, and what the gateway has learnt about it."""

import asyncio
import logging
from collections.abc import Callable

from fairshare.servers import ServerState
from llmflow.core.config.schema import Health
from proxy.engines.breaker import Breaker, State
from proxy.engines.cache_probes import Cache, CacheFindings, probe_caches
from proxy.engines.catalogue import ServerEntry
from proxy.engines.client import EngineClient
from proxy.engines.facts import ServerFacts, identify
from proxy.engines.kinds import ENGINES, Engine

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
        # Whether any of its callers must be kept out of another's cache.
        self.isolates = True
        self.breaker = Breaker(health)
        self._reported = self.breaker.state
        self.facts = ServerFacts(base_url=self.base_url)
        self._was_asked = self._was_reached = False
        self._probes: asyncio.Task[CacheFindings] | None = None
        self.on_facts: Callable[[], None] = lambda: None
        self.on_change: Callable[[Server], None] = lambda server: None
        self.configure(entry, health)

    def configure(self, entry: ServerEntry, health: Health) -> None:
        self._entry = entry
        model, first = entry.uses[0]
        # For people only, since a reload may change it. An upstream's name is unique only within its model.
        self.name, self.upstream, self.pool = f"{model.name}/{first.name}", first.name, entry.pool
        self.draining = entry.drain
        self.max_active = entry.max_active or self.facts.slots
        self._health = health
        self.breaker.configure(health)

    @property
    def engine(self) -> Engine:
        return ENGINES[self.facts.engine or self._entry.engine or "vllm"]

    @property
    def state(self) -> ServerState:
        state = ServerState.DOWN if self.draining else _STATES[self.breaker.state]
        # Until its slots are counted it has no limit, so a reload that adds it would send it the whole queue.
        is_unmeasured = self._entry.engine != "vllm" and not (self.max_active or self._was_asked)
        return ServerState.TRIAL if is_unmeasured and state is ServerState.UP else state

    def request_succeeded(self, *, was_trial: bool) -> None:
        self.breaker.request_succeeded(was_trial=was_trial)
        self._report()

    def request_failed(self) -> None:
        self.breaker.request_failed(self._clock())
        self._report()

    async def check(self) -> None:
        if await self._is_healthy():
            # At every check, since it may have restarted as something else.
            await self.learn()
            self.breaker.check_passed(self._clock())
        else:
            self._was_reached = False
            self.forget_probes()
            self.breaker.check_failed()
        self._report()

    async def learn(self) -> None:
        facts = await identify(self.client, self.key, self._health.timeout)
        # A server that is slow to answer is most likely what it was.
        if facts != self.facts and (facts.engine or not facts.problem):
            self.facts, self.max_active = facts, self._entry.max_active or facts.slots or self.max_active
            self.forget_probes()
            self.on_facts()
            if facts.engine and self._entry.engine not in (None, facts.engine):
                logger.warning(
                    "%s is %s, not %s, and is treated so", self.name, facts.engine, self._entry.engine
                )
        self._was_asked, self._was_reached = True, facts.answers
        self.on_change(self)
        if self._probes is None and self.isolates and self.facts.engine and self.facts.models:
            self._probes = asyncio.create_task(self._probe_caches())

    async def wait_for_probes(self) -> None:
        """Bounded by the probes' own timeouts. It may have come up since the last health check."""
        if not self._was_reached:
            await self.learn()
        if self._probes and not self._probes.done():
            await asyncio.wait([self._probes])

    def cache_of(self, endpoint: str) -> Cache | None:
        """What the probes found, or None if they have not ended."""
        return self._probes.result().get(endpoint) if self._probes and self._probes.done() else None

    def forget_probes(self) -> None:
        if self._probes:
            self._probes.cancel()
        self._probes = None

    async def _probe_caches(self) -> CacheFindings:
        served = self._entry.uses[0][0].served_name
        model = served if served in self.facts.models else next(iter(self.facts.models))
        try:
            findings = await probe_caches(self.client, self.key, self.facts, model)
        except OSError as error:
            logger.warning(
                "%s could not be probed, and will be again: %s", self.name, str(error) or "no answer"
            )
            self._probes = None
            return {}
        if shared := [name for name, cache in findings.items() if cache is Cache.SHARED]:
            logger.warning("%s shares its cache on %s; see `llmflow doctor`", self.name, ", ".join(shared))
        return findings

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
