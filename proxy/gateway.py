"""Builds the long-lived parts that all requests share, and starts, reloads and stops them."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry

from accounts.identity import claims_seen
from accounts.invitations import guest_links
from accounts.services import upkeep
from budgets.alerts import delivery
from budgets.alerts.fullness_metric import FullnessMetric
from budgets.ledger import Ledger, retention
from budgets.ledger.after_erasure import AfterErasure
from llmflow.core.config import Config, activate
from llmflow.core.db.queries import run_query
from llmflow.core.jobs import JobRunner
from llmflow.core.vault_token import TokenRenewal
from proxy.auth.authenticator import Authenticator
from proxy.batches import storage
from proxy.batches import upkeep as file_upkeep
from proxy.batches.running.runner import Runner
from proxy.declared.apply import MasterKeyWatch, apply
from proxy.endpoints.rewriting.isolation import Isolation
from proxy.engines.catalogue import Catalogue
from proxy.engines.cluster import Cluster, EngineKeys, read_engine_keys
from proxy.engines.last_error import LastError
from proxy.engines.roster import Roster
from proxy.limits import memory
from proxy.limits.budgets import Budgets
from proxy.limits.estimates import TokenRates
from proxy.limits.local_counters import LocalCounters
from proxy.limits.redis_counters import RedisCounters
from proxy.limits.refused_bodies import RefusedBodies
from proxy.limits.refused_calls import RefusedCalls
from proxy.notices.board import NoticeBoard
from proxy.pipeline import readiness
from proxy.pipeline.census import Census
from proxy.pipeline.ledger_metrics import LedgerMetrics
from proxy.pipeline.metrics import RequestMetrics
from proxy.pipeline.open_requests import OpenRequests
from proxy.pipeline.parts import Parts
from proxy.pipeline.run import Pipeline
from proxy.pipeline.unrecorded import Unrecorded
from proxy.redis.questions import Questions
from proxy.scheduling.dispatcher import Dispatcher

if TYPE_CHECKING:
    from proxy.redis.client import RedisClient

APPLY_SECONDS = 120


class Gateway:
    """Lives on one event loop."""

    def __init__(self, config: Config, data_dir: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock, self.registry = clock, CollectorRegistry()
        self.redis: RedisClient | None = None
        clear_redis = None
        if config.redis:
            # Imported here, so that a gateway without Redis does not pay for loading its library.
            from proxy.redis import broadcasts, client, erased_keys

            self.redis = client.RedisClient(config)
            clear_redis = erased_keys.forget
            self._broadcasts = broadcasts.Broadcasts(self.redis)
        self.jobs = JobRunner(is_leader=lambda: not self.redis or self.redis.is_leader)
        self.authenticator = Authenticator(config, clock)
        self.open_requests = OpenRequests(self.authenticator.cache.changes, config.key_cache_ttl)
        self.questions = Questions(self.redis)
        self.questions.answerers |= Census(self.open_requests.by_id, clock).answerers
        self.questions.answerers["errors"] = self._last_errors
        self.counters = RedisCounters(self.redis, clock) if self.redis else LocalCounters(clock)
        self.ledger = Ledger(data_dir / "spool", config.store, before_storing=self.counters.settled)
        self._after_erasure = AfterErasure(self.ledger.spool, clear_redis)
        self.budgets = Budgets(config, clock, self.ledger, self.counters)
        self.cluster = Cluster(self.jobs, clock, on_facts=self._publish_catalogue)
        self.roster = Roster(config, clock, on_change=self._follow_roster)
        self._refused_calls = RefusedCalls(clock)
        if self.redis:
            self._refused_calls.tell_others = self._broadcasts.share("refusal", self._refused_calls.hear)
            self.cluster.on_finding = self._broadcasts.share("server", self.cluster.hear)
            self.roster.tell_others = self._broadcasts.share("roster", self.roster.read_job.wake)
        self.dispatcher = Dispatcher(self.cluster, self.counters, clock, self.registry)
        self.unrecorded = Unrecorded()
        self.notices = NoticeBoard(lambda: self.budgets.names)
        self._refused_bodies = RefusedBodies(clock)
        self._token_rates, self._metrics = TokenRates(), RequestMetrics(self.registry)
        self.budgets.on_rename = self.dispatcher.follow_renames
        self.fullness = FullnessMetric(self.registry, clock)
        self._ledger_metrics = LedgerMetrics(self.ledger, self.budgets, self.registry)
        self.batches = Runner(lambda: self.pipeline, clock, self.registry, has_replicas=bool(self.redis))
        self._refused_calls.on_refusal = self.batches.make_room
        self._configure(config, *_read_secrets(config))

    async def start(self) -> None:
        await run_query(apply, self.config, deadline=APPLY_SECONDS)
        # Reading the budgets stores what the spool holds, so the usage that is loaded next includes it.
        await self.ledger.adopt_orphans()
        await self.budgets.start()
        await self.notices.start()
        await self.dispatcher.load_usage(self.config.fairshare.half_life)
        self.authenticator.start(after_change=self.open_requests.after_change.wake)
        await self.roster.start()
        # Before the first request, which needs each server's engine and slots.
        await self.cluster.learn()
        if self.redis:
            # Last, so that this replica joins the others with what it has read from the ledger.
            self._broadcasts.start()
            await self.redis.start()
        await storage.open_early()
        await self.batches.start()
        self.cluster.start_health_checks()
        self.jobs.start(self.roster.read_job, self.roster.drain_job)
        self.jobs.start(*self.authenticator.jobs(), *self.budgets.jobs, self.dispatcher.history.job)
        self.jobs.start(self.unrecorded.job, memory.job(), self.dispatcher.capacity_job)
        self.jobs.start(self.open_requests.after_change, self.open_requests.in_turn)
        self.jobs.start(
            *self.ledger.jobs(lambda: self.redis.replicas if self.redis else 1),
            self._ledger_metrics.job,
            delivery.job(self.ledger),
            retention.job(),
        )
        self.jobs.start(MasterKeyWatch().job, *upkeep.jobs())
        self.jobs.start(*self._after_erasure.jobs(), *file_upkeep.jobs(), *self.batches.jobs)
        self.jobs.start(TokenRenewal().job, readiness.job(self.problem, self.registry), self.fullness.job)
        self.jobs.start(guest_links.requests.job(), claims_seen.job(), self.notices.job)

    async def reload(self, config: Config) -> None:
        """All that can fail or block comes first, so that the change itself is one step."""
        secrets = await asyncio.to_thread(_read_secrets, config)
        names = await run_query(apply, config, deadline=APPLY_SECONDS)
        if names.renames != self.budgets.names.renames:
            await self.budgets.refresh()
        if config.billing.time_zone != self.config.billing.time_zone:
            # It is read once this step is over, and so in the new zone.
            self.budgets.read_again()
        self._configure(activate(config), *secrets)
        self.roster.follow_reload()
        self.cluster.start_health_checks()

    def problem(self) -> str | None:
        """Why new requests are being refused, if they are. A load balancer should then send none here."""
        if not self.ledger.spool.has_room():
            return "the spool has no room for another record"
        if self.budgets.are_stale:
            return "the budgets cannot be read from the database"
        return self.redis.problem() if self.redis else None

    def stop_admitting(self) -> None:
        """Waiters get a 503 that they can retry elsewhere, and no attempt starts. Running ones go on."""
        self.batches.stop_admitting()
        self.dispatcher.stop_admitting()

    async def stop(self) -> None:
        await self.batches.stop()
        # A recount corrects the spend in Redis too.
        await self.unrecorded.finish_recounts()
        # Before the jobs, so that the other replicas get this one's slots without waiting for the database.
        if self.redis:
            await self.redis.close()
            self._broadcasts.close()
        self.roster.close()
        await self.jobs.stop()
        self.notices.close()
        for part in (self.dispatcher, self.cluster, self.authenticator, self.budgets, self.ledger.spool):
            part.close()

    async def _last_errors(self) -> dict[str, LastError | None]:
        return {url: server.health.last_error for url, server in self.cluster.servers.items()}

    def _configure(self, config: Config, isolation: Isolation, keys: EngineKeys) -> None:
        self.config, self._isolation = config, isolation
        self.roster.configure(config)
        self.cluster.configure(self.roster.catalogue, keys, config)
        self.authenticator.tokens.configure(config.jwt_blocks)
        self.dispatcher.configure(self.roster.catalogue, config)
        self._publish_catalogue()

    def _follow_roster(self) -> None:
        self.cluster.follow(self.roster.catalogue)
        self.dispatcher.configure(self.roster.catalogue, self.config)
        self._publish_catalogue()

    def _publish_catalogue(self) -> None:
        """Gives new requests the file's models, with what their servers have said of them."""
        listed = self.roster.catalogue
        contexts, kinds = self.cluster.contexts(listed), self.cluster.kinds(listed)
        self.catalogue = listed.with_contexts(contexts).with_kinds(kinds)
        parts = Parts(
            config=self.config,
            catalogue=self.catalogue,
            cluster=self.cluster,
            isolation=self._isolation,
            counters=self.counters,
            budgets=self.budgets,
            refused_bodies=self._refused_bodies,
            refused_calls=self._refused_calls,
            token_rates=self._token_rates,
            dispatcher=self.dispatcher,
            ledger=self.ledger,
            unrecorded=self.unrecorded,
            open_requests=self.open_requests,
            notices=self.notices,
            metrics=self._metrics,
            clock=self.clock,
            latest=lambda: self.pipeline.parts,
        )
        self.pipeline = Pipeline(parts)


def _read_secrets(config: Config) -> tuple[Isolation, EngineKeys]:
    return Isolation(config), read_engine_keys(Catalogue.of(config), config)
