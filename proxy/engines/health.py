"""Judges one server by its own faults.

A client can make a sound server fail a request, or keep it waiting. So requests only raise a suspicion, and
a probe of the gateway's own settles it. The same probe brings the server back.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Mapping

from llmflow.core.config import Config
from proxy.engines.breaker import Breaker, Cause, State
from proxy.engines.client import EngineClient, OwnShortage
from proxy.engines.last_error import OF_PROBES, LastError
from proxy.engines.work_probes import Verdict, probe_work, read_progress

logger = logging.getLogger(__name__)

# A server that has had work and sent nothing for this long is probed.
QUIET_SECONDS = 15
# While a probe waits, the server is looked at this often for other signs of work.
POLL_SECONDS = 1.0
# Once a probe has waited this long with no such sign, new requests prefer other servers.
SUSPECT_SECONDS = 5


class ServerHealth:
    def __init__(
        self, client: EngineClient, config: Config, clock: Callable[[], float], on_change: Callable[[], None]
    ) -> None:
        self.breaker, self.clock = Breaker(config.health), clock
        self._client, self._on_change = client, on_change
        self.engine: str | None = None
        # The API key for each model that it is listed for, by the model's name on the server.
        self._keys: Mapping[str, str | None] = {}
        # The models that it does not serve: all, those that its own list lacks, and those that it refused.
        self.missing: set[str] = set()
        self._unlisted: set[str] = set()
        self._refused: set[str] = set()
        self.is_suspect = False
        self.last_error: LastError | None = None
        # What another replica has just found. The next check shows whether it is true here too.
        self.reported: Cause | None = None
        # The attempts that it is running, oldest first: when each was sent, and for which model.
        self.running: dict[str, tuple[float, str]] = {}
        self.output_at = -math.inf
        # In a row: requests that failed, those of them that point to the server, and probes that failed.
        self._failures = self._accusations = self._failed_probes = 0
        # Attempts that ended unanswered since its last output: when the first began, and the last ended.
        self._unanswered, self._unanswered_since, self._unanswered_at = 0, math.inf, math.inf
        self._probed_at = -math.inf
        self._suspected_model = ""
        self._progress: bytes | None = None
        self._probing: asyncio.Task[None] | None = None

    def configure(self, keys: Mapping[str, str | None], config: Config) -> None:
        self._keys, self._settings = keys, config.health
        self._header_timeout = config.limits.upstream_header_timeout
        self.breaker.configure(config.health)
        self._follow_models()

    def stop(self) -> None:
        self.is_suspect = False
        if self._probing:
            self._probing.cancel()

    def set_unlisted(self, models: set[str]) -> None:
        self._unlisted = models
        self._follow_models()

    @property
    def seems_dead(self) -> bool:
        """An engine that is stopping may fail its checks, and still finish its streams."""
        return self.breaker.failed_last_check and not self.had_output_within(self._settings.interval)

    def had_output_within(self, seconds: float) -> bool:
        return self.clock() - self.output_at <= seconds

    def works_elsewhere(self) -> None:
        """Only one replica gets the request that proves a server on trial."""
        if self.breaker.awaits_probe:
            self.breaker.close()
            self._on_change()

    def request_succeeded(self, *, was_trial: bool) -> None:
        self._failures = self._accusations = self._failed_probes = 0
        self.breaker.request_succeeded(was_trial=was_trial)
        if was_trial:
            self._on_change()

    def connection_failed(self, *, timed_out: bool) -> None:
        # One that is slow to accept and still answers others is only busy.
        if not (timed_out and self.had_output_within(self._settings.interval)):
            self.breaker.connection_failed()
            self._on_change()

    def request_failed(self, model: str) -> None:
        """The request may be the cause. If nothing works meanwhile, a later health check probes."""
        self._failures, self._suspected_model = self._failures + 1, model

    def accuse(self, model: str) -> None:
        """For a failure that points to the server: by its kind, or since the request worked on another."""
        self._accusations += 1
        if self.breaker.state is State.TRIAL:
            self.breaker.open(Cause.FAILING, self.clock())
            self._on_change()
        elif self._is_accused and self.breaker.state is State.CLOSED:
            self.is_suspect = True
            self.start_probe(model)

    def left_unanswered(self, model: str, sent_at: float) -> None:
        """For an attempt that was given up while it waited for the server, by whomever."""
        self._forget_answered()
        self._unanswered, self._unanswered_at = self._unanswered + 1, self.clock()
        self._unanswered_since, self._suspected_model = min(self._unanswered_since, sent_at), model
        settings = self._settings
        if self._unanswered >= settings.failure_threshold and self._silence() >= settings.timeout:
            self.start_probe(model)

    def start_probe(self, model: str) -> None:
        if not self._probing or self._probing.done():
            self._probing = asyncio.create_task(self._probe_patiently(model))

    async def passes_check(self) -> bool | None:
        """None if the check says nothing about the server."""
        try:
            async with asyncio.timeout(self._settings.timeout):
                response = await self._client.send("GET", self._settings.path, {})
                response.close()
        except OwnShortage as error:
            logger.warning("%s could not be checked: %s", self._client.base_url, error)
            return None
        except TimeoutError:
            if await self._is_busy():
                return None
            problem = "It did not answer its health check in time."
        except OSError:
            problem = "It could not be reached for its health check."
        else:
            self._progress = None
            if response.is_success or response.status_code == 429:
                return response.is_success or None
            problem = f"It answered its health check with status {response.status_code}."
        self.last_error = LastError(problem)
        return False

    def check_failed(self, *, is_confirmation: bool = False) -> None:
        self.breaker.check_failed(is_confirmation=is_confirmation or self.reported is not None)
        self.reported = None
        self._on_change()

    async def check_passed(self) -> None:
        self.breaker.check_passed()
        self._on_change()
        for model in self._refused - self._unlisted:
            if await self._probe_briefly(model) not in (Verdict.WRONG_MODEL, Verdict.SILENT):
                self._refused.discard(model)
                self._follow_models()
        # A model that is in use, since a probe would make llama.cpp's router load any other.
        _, model = next(iter(self.running.values()), (0, self._suspected_model))
        reported, self.reported = self.reported, None
        if self.breaker.awaits_probe:
            # A new probe each time, since a server that recovers may never answer the one that it was left.
            if (verdict := await self._probe_briefly(model)) is not Verdict.SILENT:
                self._judge(verdict, model)
            else:
                self.start_probe(model)
        elif reported in (Cause.FAILING, Cause.STALLED):
            if await self._probe_briefly(model) is not Verdict.WORKING:
                self.breaker.open(reported, self.clock())
                self._on_change()
        elif self.breaker.state is State.CLOSED and (
            self._failures >= self._settings.failure_threshold
            or self._silence() >= min(QUIET_SECONDS, self._header_timeout)
        ):
            self.start_probe(model)

    @property
    def _is_accused(self) -> bool:
        return self._accusations >= self._settings.failure_threshold

    def _forget_answered(self) -> None:
        if self.output_at > self._unanswered_at:
            self._unanswered, self._unanswered_since = 0, math.inf

    def _silence(self) -> float:
        """For how long it has had work to do, and sent nothing."""
        self._forget_answered()
        sent_at, _ = next(iter(self.running.values()), (math.inf, ""))
        return self.clock() - max(min(sent_at, self._unanswered_since), self.output_at, self._probed_at)

    async def _is_busy(self) -> bool:
        if self.had_output_within(self._settings.interval + self._settings.timeout):
            return True
        before, self._progress = self._progress, await self._read_progress() or self._progress
        return bool(before) and before != self._progress

    async def _read_progress(self) -> bytes | None:
        key = next(filter(None, self._keys.values()), None)
        return await read_progress(self._client, key, self.engine, self._settings.timeout)

    async def _probe(self, model: str) -> Verdict:
        """One model's failure, or one wrong key, does not condemn a server on which another model works."""
        earlier = set(self.running)
        names = sorted(self._keys.keys() - (self.missing - {model}), key=lambda name: (name != model, name))
        verdicts = []
        for name in names:
            verdicts.append(await probe_work(self._client, self._keys.get(name), name))
            if verdicts[-1] is Verdict.WORKING:
                return Verdict.WORKING
            if verdicts[0] is not Verdict.FAILING:
                break
        if verdicts[:1] == [Verdict.NOT_READY] and not earlier.isdisjoint(self.running):
            return Verdict.WORKING
        return verdicts[0] if verdicts else Verdict.UNKNOWN

    async def _probe_briefly(self, model: str) -> Verdict:
        try:
            async with asyncio.timeout(self._settings.timeout):
                return await self._probe(model)
        except TimeoutError:
            return Verdict.SILENT

    async def _probe_patiently(self, model: str) -> None:
        probe = asyncio.create_task(self._probe(model))
        try:
            verdict = await self._wait_for(probe)
        finally:
            probe.cancel()
            self.is_suspect = False
        self._judge(verdict, model)

    async def _wait_for(self, probe: asyncio.Task[Verdict]) -> Verdict:
        """The probe may be queued behind others' work, so its silence counts only if nothing else moves."""
        earlier, output_at = set(self.running), self.output_at
        sent_at = first_in_line_at = self.clock()
        progress: set[bytes | None] = set()
        while not (await asyncio.wait([probe], timeout=POLL_SECONDS))[0]:
            progress.add(latest := await self._read_progress())
            if probe.done():
                break
            if self.output_at != output_at or (latest and len(progress - {None}) > 1):
                return Verdict.WORKING
            now = self.clock()
            if None in progress and not earlier.isdisjoint(self.running):
                first_in_line_at = now
            self.is_suspect |= now - sent_at >= SUSPECT_SECONDS
            # By the second bound, every plain request that was ahead of the probe has been given up.
            if (
                now - first_in_line_at >= self._settings.stall_timeout
                or now - sent_at >= self._header_timeout + self._settings.timeout
            ):
                return Verdict.SILENT
        return probe.result()

    def _judge(self, verdict: Verdict, model: str) -> None:
        breaker, now = self.breaker, self.clock()
        self._probed_at, self._suspected_model = now, model
        self._unanswered, self._unanswered_since = 0, math.inf
        if verdict in OF_PROBES:
            self.last_error = LastError(OF_PROBES[verdict])
        has_failed = verdict in (Verdict.FAILING, Verdict.NOT_READY)
        self._failed_probes = self._failed_probes + 1 if has_failed else 0
        has_enough_evidence = self._is_accused or self._failed_probes >= self._settings.failure_threshold
        if not has_failed:
            self._failures = self._accusations = 0
        if verdict is Verdict.WRONG_MODEL:
            self._refused.add(model)
            self._follow_models()
        elif breaker.awaits_probe:
            if verdict is Verdict.WORKING:
                self.stop()
                breaker.close()
            elif verdict is Verdict.UNKNOWN:
                breaker.try_after_cooldown(now)
        elif breaker.state is State.CLOSED and verdict is Verdict.SILENT:
            breaker.open(Cause.STALLED, now)
        elif breaker.state is State.CLOSED and verdict is not Verdict.WORKING and has_enough_evidence:
            breaker.open(Cause.FAILING, now)
        self._on_change()

    def _follow_models(self) -> None:
        self._refused &= self._keys.keys()
        missing = self._refused | (self._unlisted & self._keys.keys())
        for model in missing - self.missing:
            logger.warning('%s does not serve "%s"; see `llmflow doctor`', self._client.base_url, model)
        self.missing = missing
        if missing and missing == self._keys.keys():
            self.breaker.open(Cause.WRONG_MODEL, self.clock())
        elif self.breaker.cause is Cause.WRONG_MODEL:
            self.breaker.close()
        self._on_change()
