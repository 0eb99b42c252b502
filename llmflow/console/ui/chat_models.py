"""Which models to offer where a chat is wanted. The configuration does not say, but the servers have."""

from collections.abc import Iterable

from llmflow.core.config.schema import Model
from proxy import runtime
from proxy.engines.cache_probes import Cache
from proxy.engines.kinds import WHISPERCPP
from proxy.engines.servers import Server


def refuses_chat(model: Model) -> bool:
    """Whether its servers have refused the gateway's own chat, as those of an embedding model do."""
    found = {server.cache_of(model.served_name, "chat") for server in _servers_of(model)}
    return found - {None} == {Cache.UNSERVED} or _runs_on_whispercpp(model)


def is_for_audio(model: Model) -> bool:
    return model.cost.stated_audio is not None or _runs_on_whispercpp(model)


def _runs_on_whispercpp(model: Model) -> bool:
    return {server.engine for server in _servers_of(model)} == {WHISPERCPP}


def _servers_of(model: Model) -> list[Server]:
    servers = runtime.gateway().cluster.servers
    return [servers[each.base_url] for each in model.upstreams.values() if each.base_url in servers]


def best_for_chat(models: Iterable[Model]) -> list[Model]:
    """Where no server has said, a price for output is the best sign that a model writes."""
    return sorted(models, key=lambda model: (refuses_chat(model), not model.cost.stated_output))
