"""Keeps a `Server`, with its connections and its health checks, for each server in the catalogue."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from llmflow.core.config import Config
from llmflow.core.config.schema import Model
from llmflow.core.config.secret_references import SecretReference
from llmflow.core.config.secrets import SecretError, read_secret
from llmflow.core.jobs import Job, JobRunner
from proxy.engines.breaker import Cause
from proxy.engines.catalogue import Catalogue, Joined, ServerEntry
from proxy.engines.client import EngineClient, UpstreamClient
from proxy.engines.kind_probes import Kinds, kinds_of_all
from proxy.engines.servers import Server

logger = logging.getLogger(__name__)

# By the model's name and the server's base URL, which is None for all that join the model.
EngineKeys = dict[tuple[str, str | None], str | None]


def read_engine_keys(catalogue: Catalogue, config: Config) -> EngineKeys:
    """Also for the servers that have yet to join, so that a join waits for no secret."""
    files: dict[tuple[str, str | None], SecretReference | None] = {
        (model.name, url): upstream.key_file or model.key_file
        for url, server in catalogue.servers.items()
        for model, upstream in server.uses
        if not server.joined
    }
    files |= {(model.name, None): model.key_file for model in catalogue.models.values() if model.join}
    return {where: read_secret(file, config) if file else None for where, file in files.items()}


class Cluster:
    def __init__(self, jobs: JobRunner, clock: Callable[[], float], on_facts: Callable[[], None]) -> None:
        """`on_facts` is called when a server turns out to be other than was thought."""
        self.servers: dict[str, Server] = {}
        self._jobs, self._clock, self._on_facts = jobs, clock, on_facts
        # Tells the other replicas what this one has found. Theirs come back through `hear`.
        self.on_finding: Callable[[str, Cause | None], None] = lambda base_url, cause: None
        # By pool and model, then by base URL. Waiting requests hold these, so they are changed in place.
        self._upstreams: dict[tuple[str, str], dict[str, UpstreamClient]] = {}
        self._is_checking = False
        self._health_checks: dict[Server, Job] = {}
        self._key_reading: list[Job] = []
        # The served names in the catalogue that some server has been seen to list.
        self._real_names: set[str] = set()

    def configure(self, catalogue: Catalogue, keys: EngineKeys, config: Config) -> None:
        self._keys, self._config = keys, config
        self.follow(catalogue)

    def follow(self, catalogue: Catalogue) -> None:
        """Takes up other servers under the same file. The checks of those that stay go on undisturbed."""
        self._catalogue, config, before = catalogue, self._config, set(self.servers.values())
        self.servers = {url: self._server(entry, config) for url, entry in catalogue.servers.items()}
        clients = {server.client for server in self.servers.values()}
        for gone in before.difference(self.servers.values()):
            _stop_watching(gone)
            if gone.client not in clients:
                gone.client.retire()
                # A dead node closes no connection, so its requests would wait until they timed out.
                if gone.joined and gone.health.seems_dead:
                    gone.client.break_off_answers()
        for url, entry in catalogue.servers.items():
            server, models = self.servers[url], [model for model, _ in entry.uses]
            keys = {model.served_name: self._key(model, entry) for model in models}
            server.key = next(filter(None, (self._key(model, entry) for model in models)), None)
            server.on_facts, server.on_finding = self._follow_facts, self.on_finding
            server.health.configure(keys, config)
            server.isolates = config.cache_isolation != "none" and not models[0].shared_cache
        self._list_upstreams()
        self._find_wrong_models()
        if self._is_checking:
            self._follow_with_checks()

    def upstreams_of(self, model: Model) -> Mapping[str, UpstreamClient]:
        """By base URL. The mapping follows later changes to the catalogue, also from when it is empty."""
        return self._upstreams.get((model.pool, model.name), {})

    def has(self, model: Model) -> bool:
        """Whether the model is still in this pool under this name, if only waiting for servers to join."""
        return (model.pool, model.name) in self._upstreams

    def contexts(self, catalogue: Catalogue) -> dict[str, int]:
        """For each model, the longest context that one of its servers reports."""
        contexts: dict[str, int] = {}
        for url, entry in catalogue.servers.items():
            for model, _ in entry.uses:
                if context := self.servers[url].facts.context_of(model.served_name):
                    contexts[model.name] = max(context, contexts.get(model.name, 0))
        return contexts

    def kinds(self, catalogue: Catalogue) -> dict[str, Kinds]:
        """For each model, what its servers have been found to serve."""
        return {
            name: kinds_of_all(self.servers[url].kinds.found for url in self.upstreams_of(model))
            for name, model in catalogue.models.items()
        }

    def hear(self, base_url: str, cause: str | None) -> None:
        if server := self.servers.get(base_url):
            server.hear(Cause(cause) if cause else None)

    async def learn(self) -> None:
        await asyncio.gather(*(server.learn() for server in self.servers.values()))

    def start_health_checks(self) -> None:
        """Again after a reload, which may have changed them."""
        self._jobs.cancel(*self._health_checks.values(), *self._key_reading)
        self._is_checking, self._health_checks, self._key_reading = True, {}, []
        self._follow_with_checks()
        if vault := self._config.vault:
            self._key_reading = [Job("read-engine-keys", self._read_keys, min(vault.cache_ttl, 10))]
            self._jobs.start(*self._key_reading)

    def close(self) -> None:
        for server in self.servers.values():
            _stop_watching(server)
            server.client.retire()

    def _key(self, model: Model, entry: ServerEntry) -> str | None:
        return self._keys[model.name, None if entry.joined else entry.base_url]

    def _list_upstreams(self) -> None:
        before, self._upstreams = self._upstreams, {}
        for upstreams in before.values():
            upstreams.clear()
        for model in self._catalogue.models.values():
            upstreams = self._upstreams[model.pool, model.name] = before.get((model.pool, model.name), {})
            for upstream in model.upstreams.values():
                key = self._key(model, self._catalogue.servers[url := upstream.base_url])
                upstreams[url] = UpstreamClient(upstream.name, self.servers[url].client, key)

    def _follow_with_checks(self) -> None:
        for gone in self._health_checks.keys() - self.servers.values():
            self._jobs.cancel(self._health_checks.pop(gone))
        for server in self.servers.values():
            if server not in self._health_checks:
                self._health_checks[server] = server.new_check_job()
                self._jobs.start(self._health_checks[server])

    def _follow_facts(self) -> None:
        self._find_wrong_models()
        self._on_facts()

    def _find_wrong_models(self) -> None:
        """llama.cpp answers to any name, so only its list shows that it has another model.

        A name that no server has ever listed may just be the operator's own word for the right one. But
        nobody has looked at a server that joins, so it has to list the name, and its list judges no other.
        """
        wanted = {model.served_name for model in self._catalogue.models.values()}
        declared = [server for server in self.servers.values() if not server.joined]
        listed = {name for server in declared for name in server.facts.names}
        self._real_names = (self._real_names | listed) & wanted
        for server in self.servers.values():
            # One that lists nothing has not said what it serves.
            names, expected = server.facts.names, wanted if server.joined else self._real_names
            server.health.set_unlisted(expected - names if names else set())

    async def _read_keys(self) -> None:
        """Vault is asked only once `cache_ttl` has passed. A reload cancels this, so nothing stale is set."""
        try:
            keys = await asyncio.to_thread(read_engine_keys, self._catalogue, self._config)
        except SecretError as error:
            logger.warning("the engines' keys stay as they were: %s", error)
            return
        if keys != self._keys:
            self.configure(self._catalogue, keys, self._config)

    def _server(self, entry: ServerEntry, config: Config) -> Server:
        known = self.servers.get(entry.base_url)
        if known is None or _job_of(known.joined) != _job_of(entry.joined):
            client = EngineClient(entry.base_url, config.limits, entry.networks)
            return Server(client, entry, config, self._clock)
        known.client.set_limits(config.limits)
        known.client.set_networks(entry.networks)
        if known.pool == entry.pool:
            known.configure(entry, config)
            return known
        moved = Server(known.client, entry, config, self._clock)
        # Or the rename of a pool would refuse all who wait for its joined servers.
        moved.lists_a_model = known.lists_a_model and not known.health.missing
        return moved


def _job_of(joined: Joined | None) -> tuple[str, str] | None:
    """What was learnt at an address does not hold for the next job that joins there."""
    return (joined.name, joined.model) if joined else None


def _stop_watching(server: Server) -> None:
    server.forget_probes()
    server.health.stop()
