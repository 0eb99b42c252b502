"""Which models to offer where a chat is wanted. The configuration does not say, but the servers have."""

from collections.abc import Iterable

from llmflow.core.config.schema import Model
from proxy import runtime
from proxy.engines.cache_probes import Cache


def refuses_chat(model: Model) -> bool:
    """Whether its servers have refused the gateway's own chat, as those of an embedding model do."""
    servers = runtime.gateway().cluster.servers
    found = {
        server.cache_of(model.served_name, "chat")
        for upstream in model.upstreams.values()
        if (server := servers.get(upstream.base_url))
    }
    return found - {None} == {Cache.UNSERVED}


def best_for_chat(models: Iterable[Model]) -> list[Model]:
    """Where no server has said, a price for output is the best sign that a model writes."""
    return sorted(models, key=lambda model: (refuses_chat(model), not model.cost.stated_output))
