"""One server: whether it is healthy, and what the gateway has learnt about it."""

import asyncio
import logging
from collections.abc import Callable, Hashable
from dataclasses import replace
from itertools import product

from fairshare.servers import ServerState
from llmflow.core.config import Config
from llmflow.core.jobs import Job
from proxy.engines.breaker import Cause, State
from proxy.engines.cache_probes import Cache, probe_cache, probe_unsalted, probed_endpoints
from proxy.engines.capacity import ServerCapacity, read_kv_tokens
from proxy.engines.catalogue import ServerEntry
from proxy.engines.client import EngineClient
from proxy.engines.doubts import doubts_about, is_unknown
from proxy.engines.facts import ServerFacts, identify
from proxy.engines.health import ServerHealth
from proxy.engines.kind_probes import KindSurvey
from proxy.engines.kinds import ENGINES, LLAMACPP, WHISPERCPP, Engine
from proxy.engines.own_slots import FINDINGS, probe_own_slots
from proxy.engines.probe_runs import ProbeRuns
from proxy.engines.resume_findings import ResumeFindings
from proxy.engines.resume_probes import PATHS, Outcome, ResumeFinding
from proxy.engines.vocabulary import Vocabulary, probe_vocabulary

logger = logging.getLogger(__name__)

# A server that is out of service is checked this often, so that it is back as soon as it works.
RECHECK_SECONDS = 1.0
# A server leaves a slot free for its probes for this long at most, and its only slot for less.
PROBE_SLOT_SECONDS, ONLY_SLOT_SECONDS = 300, 60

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
        self.capacity = ServerCapacity(entry)
        self.kinds = KindSurvey(client, on_change=self._follow_findings)
        # How it is other than the file says, in sentences for an operator.
        self.doubts: list[str] = []
        self._was_asked = self.lists_a_model = False
        # False from a lost connection until it has said again what it is, since it may have restarted.
        self.was_reached = False
        self._caches: ProbeRuns[Cache] = ProbeRuns(self.base_url)
        self._vocabularies: ProbeRuns[Vocabulary] = ProbeRuns(self.base_url)
        self._resuming = ResumeFindings(client, clock)
        self._cache_survey: asyncio.Task[None] | None = None
        self._resume_survey: asyncio.Task[None] | None = None
        self._clock = clock
        # Since when its probes have had a slot. A server that joins would be full before they had begun.
        self._probe_slot_since = clock() if entry.joined else None
        self.on_facts: Callable[[], None] = lambda: None
        self.on_change: Callable[[Server], None] = lambda server: None
        self.on_finding: Callable[[str, Cause | None], None] = lambda base_url, cause: None
        self.check_job: Job | None = None
        self.configure(entry, config)

    def configure(self, entry: ServerEntry, config: Config) -> None:
        self._entry, self._settings = entry, config.health
        self.name, self.upstream, self.pool = entry.name, entry.uses[0][1].name, entry.pool
        self.draining, self.joined = entry.drain, entry.joined
        self.pauses_streams = config.pools[entry.pool].pause_streams
        self.capacity.entry, self.capacity.counts = entry, config.pools[entry.pool].capacity is None
        self._slots = self.facts.slots
        self._note_doubts()

    @property
    def max_active(self) -> int | None:
        if self.capacity.counts:
            return self.capacity.limit
        return self._entry.max_active or self._slots

    @property
    def keeps_probe_slot(self) -> bool:
        """On a full server, each of the probes' many requests would wait for some answer to end."""
        since = self._probe_slot_since
        longest = ONLY_SLOT_SECONDS if self.max_active == 1 else PROBE_SLOT_SECONDS
        return self.pauses_streams and since is not None and self._clock() - since < longest

    @property
    def engine(self) -> Engine:
        return ENGINES[self.facts.engine or self._entry.engine or "vllm"]

    @property
    def is_identified(self) -> bool:
        """Whether `engine` is more than a guess about a server that has not answered."""
        return bool(self.facts.engine or self._entry.engine or self.was_reached)

    @property
    def is_unproven(self) -> bool:
        """Whether it has joined, and does not say what it serves. Anything may listen at such an address."""
        return self.joined is not None and not self.lists_a_model

    @property
    def state(self) -> ServerState:
        state = ServerState.DOWN if self.draining or self.is_unproven else _STATES[self.breaker.state]
        # Until its slots are counted it has no limit, so a reload that adds it would send it the whole queue.
        is_unmeasured = self._entry.engine != "vllm" and not (self._entry.max_active or self._was_asked)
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
            # Jobs are often killed, so a second sign that a joined server is gone is enough.
            is_confirmation = self.joined is not None and not self.was_reached
            self.was_reached = False
            self.forget_probes()
            self.health.check_failed(is_confirmation=is_confirmation)

    async def learn(self) -> None:
        facts = await identify(self.client, self.key, self._settings.timeout)
        await self._measure_kv_cache(facts)
        # A server that is slow to answer is most likely what it was.
        if facts != self.facts and (facts.engine or not facts.problem):
            self.facts, self._slots = facts, facts.slots or self._slots
            self.capacity.facts = replace(facts, slots=self._slots)
            self.health.engine = facts.engine
            self.forget_probes()
            self._follow_findings()
        if facts.answers:
            self._note_listing(facts)
        self._was_asked, self.was_reached = True, facts.answers
        self._start_surveys()
        self.on_change(self)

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

    @property
    def own_slots(self) -> int:
        """How many engine slots can each keep one scope's prompt. None can until a probe has proved it."""
        return self.facts.slots or 0 if self._caches.found.get("own slots") is Cache.ISOLATED else 0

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

    def is_probing_resume(self, model: str, endpoint: str) -> bool:
        return self._resuming.is_running((self.facts.name_of(model), endpoint))

    def resumes_like(self, model: str, endpoint: str) -> Hashable:
        """Equal for two servers only if a stream begun on one may go on on the other."""
        return self._resuming.likenesses.get((self.facts.name_of(model), endpoint), self.base_url)

    def forget_probes(self) -> None:
        for survey in filter(None, (self._cache_survey, self._resume_survey)):
            survey.cancel()
        self._cache_survey = self._resume_survey = self._probe_slot_since = None
        self.kinds.expire()
        self._caches.forget()
        self._vocabularies.forget()
        self._resuming.forget()

    @property
    def _is_router(self) -> bool:
        """A probe would make llama.cpp's router load a model, so there each waits for a request."""
        return self.facts.engine != "vllm" and len(self.facts.models) != 1

    def _note_listing(self, facts: ServerFacts) -> None:
        is_news = self.lists_a_model or not self.was_reached
        self.lists_a_model = bool(facts.names or facts.audio_path)
        if self.is_unproven and is_news:
            logger.warning("%s has joined, and gets no work: %s", self.name, facts.problem)

    async def _measure_kv_cache(self, facts: ServerFacts) -> None:
        """Its size is fixed when the engine starts, and the page that has it is long."""
        capacity = self.capacity
        if not capacity.counts or facts.engine not in (None, "vllm"):
            capacity.kv_tokens = None
        elif facts.engine and not (capacity.kv_tokens and self.was_reached and facts == self.facts):
            tokens = await read_kv_tokens(self.client, self.key, self._settings.timeout)
            capacity.kv_tokens = tokens or capacity.kv_tokens

    def _follow_findings(self) -> None:
        self._note_doubts()
        self.on_facts()

    def _note_doubts(self) -> None:
        models = [model for model, _ in self._entry.uses]
        before, self.doubts = self.doubts, doubts_about(self.facts, self.kinds.found, models)
        for doubt in self.doubts:
            if doubt not in before:
                logger.warning("%s: %s", self.name, doubt)

    def _start_surveys(self) -> None:
        if self.was_reached:
            self.kinds.start(self.key, self.facts)
            has_cache = (self.facts.engine or is_unknown(self.facts)) and self.engine is not WHISPERCPP
            if has_cache and (not self._cache_survey or self._cache_survey.done()):
                self._cache_survey = asyncio.create_task(self._probe_every_cache())
        if not (self._cache_survey and self.facts.engine):
            self._probe_slot_since = None
            return
        # One that has outlasted a health check is most likely waiting behind answers.
        needs_slot = self._resume_survey is not None and not self._resume_survey.done()
        if not needs_slot:
            needs_slot = self._resume_survey is None and self._entry.joined is not None
            self._resume_survey = asyncio.create_task(self._probe_resuming(self._cache_survey))
        if needs_slot and self._probe_slot_since is None:
            self._probe_slot_since = self._clock()

    async def _probe_every_cache(self) -> None:
        """One at a time, so as to take one slot. After a failure, the next health check goes on."""
        if self.isolates and not self._is_router:
            for endpoint in probed_endpoints(self.facts.engine):
                if await self.find_cache(self._entry.uses[0][0].served_name, endpoint) is None:
                    return
            if self.engine is LLAMACPP:
                await self._caches.find("own slots", self._probe_own_slots)

    async def _probe_own_slots(self) -> Cache:
        cache = await probe_own_slots(self.client, self.key, self.facts)
        logger.info("%s: %s", self.name, FINDINGS[cache])
        return cache

    async def _probe_resuming(self, cache_survey: asyncio.Task[None]) -> None:
        """After the caches, whatever came of them: on a full server their probes may run out of time."""
        await asyncio.wait([cache_survey])
        in_use = [model for _, model in self.health.running.values()]
        models = in_use if self._is_router else [model.served_name for model, _ in self._entry.uses]
        for endpoint, model in product(PATHS, dict.fromkeys(models)):
            if self.pauses_streams and not self.draining and model not in self.health.missing:
                await self._resuming.find(self.key, self.facts, (self.facts.name_of(model), endpoint))
        self._probe_slot_since = None
        self.on_change(self)

    def _pause_between_checks(self) -> float:
        interval = self._settings.interval
        is_in_service = self.breaker.state is State.CLOSED and not self.is_unproven
        return interval if is_in_service else min(interval, RECHECK_SECONDS)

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
