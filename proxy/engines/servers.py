"""One server: whether it is healthy, and what the gateway has learnt about it."""

import asyncio
import logging
from collections.abc import Callable

from fairshare.servers import ServerState
from llmflow.core.config.schema import Health
from proxy.engines.breaker import Breaker, State
from proxy.engines.cache_probes import Cache, probe_cache, probed_endpoints
from proxy.engines.catalogue import ServerEntry
from proxy.engines.client import EngineClient
from proxy.engines.facts import ServerFacts, identify
from proxy.engines.kinds import ENGINES, Engine
from proxy.engines.probe_runs import ProbeRuns
from proxy.engines.vocabulary import Vocabulary, probe_vocabulary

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
        # Whether its callers must be kept out of each other's cache.
        self.isolates = True
        self.breaker = Breaker(health)
        self._reported = self.breaker.state
        self.facts = ServerFacts(base_url=self.base_url)
        self._was_asked = False
        # False from a lost connection until it has said again what it is, since it may have restarted.
        self.was_reached = False
        self._caches: ProbeRuns[Cache] = ProbeRuns(self.base_url)
        self._vocabularies: ProbeRuns[Vocabulary] = ProbeRuns(self.base_url)
        self._survey: asyncio.Task[None] | None = None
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
    def is_identified(self) -> bool:
        """Whether `engine` is more than a guess about a server that has not answered."""
        return bool(self.facts.engine or self._entry.engine or self.was_reached)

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
            self.was_reached = False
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
        self._was_asked, self.was_reached = True, facts.answers
        self.on_change(self)
        is_surveying = self._survey and not self._survey.done()
        # A probe would make llama.cpp's router load a model, so there each waits until a request needs it.
        may_probe = self.facts.engine == "vllm" or (self.facts.engine and len(self.facts.models) == 1)
        if self.isolates and may_probe and not is_surveying:
            self._survey = asyncio.create_task(self._probe_every_cache(self._entry.uses[0][0].served_name))

    def cache_of(self, model: str, endpoint: str) -> Cache | None:
        """What the probe found, or None if it has not ended."""
        return self._caches.found.get((self.facts.name_of(model), endpoint))

    async def find_cache(self, model: str, endpoint: str, patience: float | None = None) -> Cache | None:
        name = self.facts.name_of(model)

        async def probe() -> Cache:
            cache = await probe_cache(self.client, self.key, self.facts, name, endpoint)
            if cache is Cache.SHARED:
                logger.warning("%s shares its cache on %s; see `llmflow doctor`", self.name, endpoint)
            return cache

        return await self._caches.find((name, endpoint), probe, patience)

    async def find_vocabulary(self, model: str) -> Vocabulary | None:
        name = self.facts.name_of(model)
        return await self._vocabularies.find(name, lambda: probe_vocabulary(self.client, self.key, name))

    def forget_probes(self) -> None:
        if self._survey:
            self._survey.cancel()
        self._survey = None
        self._caches.forget()
        self._vocabularies.forget()

    async def _probe_every_cache(self, model: str) -> None:
        """One at a time, so as to take one slot. After a failure, the next health check goes on."""
        for endpoint in probed_endpoints(self.facts.engine):
            if await self.find_cache(model, endpoint) is None:
                return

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
