"""What the probes of resuming have found on one server, and when each is due again."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable

from proxy.engines.client import EngineClient
from proxy.engines.facts import ServerFacts
from proxy.engines.probe_runs import ProbeRuns
from proxy.engines.resume_probes import Outcome, ResumeFinding, probe_resuming

logger = logging.getLogger(__name__)

# The wait after an inconclusive probe, which doubles with each further one.
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 5, 3600

# A model's name on the server, and an endpoint.
Subject = tuple[str, str]


class ResumeFindings:
    def __init__(self, client: EngineClient, clock: Callable[[], float]) -> None:
        self._client, self._clock = client, clock
        self._runs: ProbeRuns[ResumeFinding] = ProbeRuns(client.base_url)
        # The latest, which stands while the next probe runs.
        self.found: dict[Subject, ResumeFinding] = {}
        self._tries: Counter[Subject] = Counter()
        self._retry_at: dict[Subject, float] = {}
        # These outlast a restart, so that a paused stream can tell that its server is back.
        self.likenesses: dict[Subject, Hashable] = {}

    async def find(
        self, key: str | None, facts: ServerFacts, subject: Subject, patience: float | None = None
    ) -> ResumeFinding | None:
        """Runs the probe if it is due. None if the first has not ended."""

        async def probe() -> ResumeFinding:
            finding = await probe_resuming(self._client, key, facts, *subject, self._tries[subject])
            self._note(facts, subject, finding)
            return finding

        if subject in self._retry_at and self._clock() >= self._retry_at[subject]:
            del self._retry_at[subject], self._runs.found[subject]
        await self._runs.find(subject, probe, patience)
        return self.found.get(subject)

    def is_running(self, subject: Subject) -> bool:
        return self._runs.is_running(subject)

    def forget(self) -> None:
        self._runs.forget()
        self.found.clear()
        self._tries.clear()
        self._retry_at.clear()

    def _note(self, facts: ServerFacts, subject: Subject, finding: ResumeFinding) -> None:
        model, endpoint = subject
        self.found[subject] = finding
        if finding.outcome is Outcome.PASSED:
            self.likenesses[subject] = (
                facts.engine,
                facts.context_of(model),
                finding.tokenizer,
                finding.thinks,
            )
            logger.info('%s resumes %s on "%s"', self._client.base_url, endpoint, model)
        elif finding.outcome is Outcome.INCONCLUSIVE:
            wait = min(FIRST_RETRY_SECONDS << min(self._tries[subject], 20), MAX_RETRY_SECONDS)
            self._tries[subject] += 1
            self._retry_at[subject] = self._clock() + wait
        if finding.outcome in (Outcome.FAILED, Outcome.INCONCLUSIVE):
            message = '%s is not proved to resume %s on "%s", so none is paused there: %s'
            logger.warning(message, self._client.base_url, endpoint, model, finding.reason)
