"""Keeps a `Server`, with its connections and its health checks, for each server in the catalogue."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from llmflow.core.config import Config
from llmflow.core.config.schema import Model
from llmflow.core.config.secrets import SecretError, read_secret
from llmflow.core.jobs import Job, JobRunner
from proxy.engines.breaker import Cause
from proxy.engines.catalogue import Catalogue, ServerEntry
from proxy.engines.client import EngineClient, UpstreamClient
from proxy.engines.kind_probes import Kinds, kinds_of_all
from proxy.engines.servers import Server

logger = logging.getLogger(__name__)

# By the model's name and the server's base URL.
EngineKeys = dict[tuple[str, str], str | None]


def read_engine_keys(catalogue: Catalogue, config: Config) -> EngineKeys:
    return {
        (model.name, url): read_secret(file, config)
        if (file := upstream.key_file or model.key_file)
        else None
        for url, server in catalogue.servers.items()
        for model, upstream in server.uses
    }


class Cluster:
    def __init__(self, jobs: JobRunner, clock: Callable[[], float], on_facts: Callable[[], None]) -> None:
        """`on_facts` is called when a server turns out to be other than was thought."""
        self.servers: dict[str, Server] = {}
        self._jobs, self._clock, self._on_facts = jobs, clock, on_facts
        # Tells the other replicas what this one has found. Theirs come back through `hear`.
        self.on_finding: Callable[[str, Cause | None], None] = lambda base_url, cause: None
        # By pool and model, then by base URL. Waiting requests hold these, so they are changed in place.
        self._upstreams: dict[tuple[str, str], dict[str, UpstreamClient]] = {}
        # Kept after their server has left the catalogue, since a stream may still be running on one.
        self._clients: dict[str, EngineClient] = {}
        self._health_checks: list[Job] = []
        # The served names in the catalogue that some server has been seen to list.
        self._real_names: set[str] = set()

    def configure(self, catalogue: Catalogue, keys: EngineKeys, config: Config) -> None:
        self._catalogue, self._keys, self._config = catalogue, keys, config
        before = set(self.servers.values())
        self.servers = {url: self._server(entry, config) for url, entry in catalogue.servers.items()}
        for gone in before.difference(self.servers.values()):
            gone.forget_probes()
            gone.health.stop()
        for url, entry in catalogue.servers.items():
            server, models = self.servers[url], [model for model, _ in entry.uses]
            server.key = next(filter(None, (keys[model.name, url] for model in models)), None)
            server.on_facts, server.on_finding = self._follow_facts, self.on_finding
            server.health.configure({model.served_name: keys[model.name, url] for model in models}, config)
            server.isolates = config.cache_isolation != "none" and not models[0].shared_cache
        for upstreams in self._upstreams.values():
            upstreams.clear()
        for model in catalogue.models.values():
            for upstream in model.upstreams.values():
                server = self.servers[url := upstream.base_url]
                client = UpstreamClient(upstream.name, server.client, keys[model.name, url])
                self._upstreams.setdefault((model.pool, model.name), {})[url] = client
        self._upstreams = {where: upstreams for where, upstreams in self._upstreams.items() if upstreams}
        self._find_wrong_models()

    def upstreams_of(self, model: Model) -> Mapping[str, UpstreamClient]:
        """By base URL. The mapping follows later changes to the catalogue."""
        return self._upstreams.get((model.pool, model.name), {})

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
        self._jobs.cancel(*self._health_checks)
        self._health_checks = [server.new_check_job() for server in self.servers.values()]
        if vault := self._config.vault:
            self._health_checks.append(Job("read-engine-keys", self._read_keys, min(vault.cache_ttl, 10)))
        self._jobs.start(*self._health_checks)

    def close(self) -> None:
        for server in self.servers.values():
            server.forget_probes()
            server.health.stop()
        for client in self._clients.values():
            client.close()

    def _follow_facts(self) -> None:
        self._find_wrong_models()
        self._on_facts()

    def _find_wrong_models(self) -> None:
        """llama.cpp answers to any name, so only its list shows that it has another model.

        A name that no server has ever listed may just be the operator's own word for the right one.
        """
        wanted = {model.served_name for model in self._catalogue.models.values()}
        listed = {name for server in self.servers.values() for name in server.facts.names}
        self._real_names = (self._real_names | listed) & wanted
        for server in self.servers.values():
            # One that lists nothing has not said what it serves.
            names = server.facts.names
            server.health.set_unlisted(self._real_names - names if names else set())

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
        url = entry.base_url
        if url not in self._clients:
            self._clients[url] = EngineClient(url, config.limits)
        self._clients[url].set_limits(config.limits)
        if (known := self.servers.get(url)) is None or known.pool != entry.pool:
            return Server(self._clients[url], entry, config, self._clock)
        known.configure(entry, config)
        return known
