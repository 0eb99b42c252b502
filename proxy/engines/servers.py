"""One server: whether it is healthy, and what the gateway has learnt about it."""

import asyncio
import logging
from collections.abc import Callable, Hashable
from itertools import product

from fairshare.servers import ServerState
from llmflow.core.config import Config
from llmflow.core.jobs import Job
from proxy.engines.breaker import Cause, State
from proxy.engines.cache_probes import Cache, probe_cache, probe_unsalted, probed_endpoints
from proxy.engines.catalogue import ServerEntry
from proxy.engines.client import EngineClient
from proxy.engines.facts import ServerFacts, identify
from proxy.engines.health import ServerHealth
from proxy.engines.kinds import ENGINES, WHISPERCPP, Engine
from proxy.engines.probe_runs import ProbeRuns
from proxy.engines.resume_findings import ResumeFindings
from proxy.engines.resume_probes import PATHS, Outcome, ResumeFinding
from proxy.engines.vocabulary import Vocabulary, probe_vocabulary

logger = logging.getLogger(__name__)

# A server that is out of service is checked this often, so that it is back as soon as it works.
RECHECK_SECONDS = 1.0

_STATES = {State.CLOSED: ServerState.UP, State.TRIAL: ServerState.TRIAL, State.OPEN: ServerState.DOWN}


class Server:
    def __init__(
        self, client: EngineClient, entry: ServerEntry, config: Config, clock: Callable[[], float]
    ) -> None:
        self.client, self.base_url = client, client.base_url
        # The API key of one of its upstreams, for the gateway's own questions.
        self.key: str | None = None
        # Whether its callers must be kept out of each other's cache.
        self.isolates = True
        self.health = ServerHealth(client, config, clock, on_change=self._report)
        self.breaker = self.health.breaker
        self._reported = self.breaker.state
        self.facts = ServerFacts(base_url=self.base_url)
        self._was_asked = False
        # False from a lost connection until it has said again what it is, since it may have restarted.
        self.was_reached = False
        self._caches: ProbeRuns[Cache] = ProbeRuns(self.base_url)
        self._vocabularies: ProbeRuns[Vocabulary] = ProbeRuns(self.base_url)
        self._resuming = ResumeFindings(client, clock)
        self._cache_survey: asyncio.Task[None] | None = None
        self._resume_survey: asyncio.Task[None] | None = None
        self.on_facts: Callable[[], None] = lambda: None
        self.on_change: Callable[[Server], None] = lambda server: None
        self.on_finding: Callable[[str, Cause | None], None] = lambda base_url, cause: None
        self.check_job: Job | None = None
        self.configure(entry, config)

    def configure(self, entry: ServerEntry, config: Config) -> None:
        self._entry, self._settings = entry, config.health
        model, first = entry.uses[0]
        # For people only, since a reload may change it. An upstream's name is unique only within its model.
        self.name, self.upstream, self.pool = f"{model.name}/{first.name}", first.name, entry.pool
        self.draining = entry.drain
        self.pauses_streams = config.pools[entry.pool].pause_streams
        self.max_active = entry.max_active or self.facts.slots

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

    def new_check_job(self) -> Job:
        self.check_job = Job("check-servers", self.check, self._pause_between_checks, at_start=True)
        return self.check_job

    def hear(self, cause: Cause | None) -> None:
        """Takes another replica's finding: why the server is out of service, or None if a trial proved it."""
        if cause is None:
            self.health.works_elsewhere()
        elif self.breaker.state is State.CLOSED and self.check_job:
            self.health.reported = cause
            self.check_job.wake()

    async def check(self) -> None:
        if passed := await self.health.passes_check():
            # At every check, since it may have restarted as something else.
            await self.learn()
            await self.health.check_passed()
        elif passed is False:
            self.was_reached = False
            self.forget_probes()
            self.health.check_failed()

    async def learn(self) -> None:
        facts = await identify(self.client, self.key, self._settings.timeout)
        # A server that is slow to answer is most likely what it was.
        if facts != self.facts and (facts.engine or not facts.problem):
            self.facts, self.max_active = facts, self._entry.max_active or facts.slots or self.max_active
            self.health.engine = facts.engine
            self.forget_probes()
            self.on_facts()
            if facts.engine and self._entry.engine not in (None, facts.engine):
                logger.warning(
                    "%s is %s, not %s, and is treated so", self.name, facts.engine, self._entry.engine
                )
        self._was_asked, self.was_reached = True, facts.answers
        self.on_change(self)
        if self.facts.engine and self.engine is not WHISPERCPP:
            if not self._cache_survey or self._cache_survey.done():
                self._cache_survey = asyncio.create_task(self._probe_every_cache())
            if not self._resume_survey or self._resume_survey.done():
                self._resume_survey = asyncio.create_task(self._probe_resuming(self._cache_survey))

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

    async def find_unsalted_cache(self) -> Cache | None:
        return await self._caches.find("unsalted", lambda: probe_unsalted(self.client, self.key))

    async def find_vocabulary(self, model: str) -> Vocabulary | None:
        name = self.facts.name_of(model)
        return await self._vocabularies.find(name, lambda: probe_vocabulary(self.client, self.key, name))

    def resuming_of(self, model: str, endpoint: str) -> ResumeFinding | None:
        """What the probe found, or None if it has not ended."""
        return self._resuming.found.get((self.facts.name_of(model), endpoint))

    def can_resume(self, model: str, endpoint: str, has_tools: bool = False) -> bool:
        """False until a probe has passed, and again from a restart until the next one has."""
        finding = self.resuming_of(model, endpoint)
        return self.pauses_streams and finding is not None and finding.allows(has_tools)

    async def find_resume(
        self, model: str, endpoint: str, has_tools: bool = False, patience: float | None = None
    ) -> bool | None:
        """Like `can_resume`, but waits for the probe. None if it has not ended, or proved nothing."""
        if not self.was_reached:
            await self.learn()
        if not (self.was_reached and self.facts.engine):
            return False if self.was_reached else None
        subject = self.facts.name_of(model), endpoint
        finding = await self._resuming.find(self.key, self.facts, subject, patience)
        return None if not finding or finding.outcome is Outcome.INCONCLUSIVE else finding.allows(has_tools)

    def resumes_like(self, model: str, endpoint: str) -> Hashable:
        """Equal for two servers only if a stream begun on one may go on on the other."""
        return self._resuming.likenesses.get((self.facts.name_of(model), endpoint), self.base_url)

    def forget_probes(self) -> None:
        for survey in filter(None, (self._cache_survey, self._resume_survey)):
            survey.cancel()
        self._cache_survey = self._resume_survey = None
        self._caches.forget()
        self._vocabularies.forget()
        self._resuming.forget()

    @property
    def _is_router(self) -> bool:
        """A probe would make llama.cpp's router load a model, so there each waits for a request."""
        return self.facts.engine != "vllm" and len(self.facts.models) != 1

    async def _probe_every_cache(self) -> None:
        """One at a time, so as to take one slot. After a failure, the next health check goes on."""
        if self.isolates and not self._is_router:
            for endpoint in probed_endpoints(self.facts.engine):
                if await self.find_cache(self._entry.uses[0][0].served_name, endpoint) is None:
                    return

    async def _probe_resuming(self, cache_survey: asyncio.Task[None]) -> None:
        """After the caches, whatever came of them: on a full server their probes may run out of time."""
        await asyncio.wait([cache_survey])
        in_use = [model for _, model in self.health.running.values()]
        models = in_use if self._is_router else [model.served_name for model, _ in self._entry.uses]
        for endpoint, model in product(PATHS, dict.fromkeys(models)):
            if self.pauses_streams and not self.draining and model not in self.health.missing:
                await self._resuming.find(self.key, self.facts, (self.facts.name_of(model), endpoint))

    def _pause_between_checks(self) -> float:
        interval = self._settings.interval
        return interval if self.breaker.state is State.CLOSED else min(interval, RECHECK_SECONDS)

    def _report(self) -> None:
        breaker, was = self.breaker, self._reported
        if breaker.state is not was:
            cause = f": {breaker.cause.value}" if breaker.cause and breaker.state is State.OPEN else ""
            logger.warning("the breaker of %s went from %s to %s%s", self.name, was, breaker.state, cause)
            self._reported = breaker.state
            self.on_change(self)
            if breaker.state is State.OPEN or was is State.TRIAL:
                self.on_finding(self.base_url, breaker.cause)
            if was is State.CLOSED and self.check_job:
                self.check_job.wake()
