"""Fits a prepared request to the server that an attempt has been given, or refuses it there."""

import orjson

from proxy.endpoints.base import Endpoint
from proxy.endpoints.prepared import PreparedRequest
from proxy.endpoints.rewriting.grammar import check_grammar
from proxy.engines.cache_probes import Cache
from proxy.engines.kinds import PROBED_ENDPOINTS, isolating_fields
from proxy.engines.servers import Server
from proxy.errors import ApiError, unavailable


async def adapt(
    request: PreparedRequest, endpoint: Endpoint, server: Server, priority: int
) -> tuple[str, bytes]:
    """Returns the path and the body to send."""
    if (request.salt and endpoint.name in PROBED_ENDPOINTS) or request.work.grammar:
        await server.wait_for_probes()
    engine = request.engine = server.engine
    if engine.name not in endpoint.engines:
        raise _unsupported(f'"{request.model.name}" runs on {engine.name}, which has no {endpoint.path}.')
    if request.work.grammar and (engine.crashes_on_bad_grammar or not server.facts.engine):
        check_grammar(request.work.grammar, server.facts.vocabulary_size)
    added: dict[str, object] = {"priority": priority}
    if request.salt:
        added |= isolating_fields(request.salt)
        request.as_chat = endpoint.can_go_as_chat and server.cache_of(endpoint.name) is not Cache.ISOLATED
        _require_isolation(request, "chat" if request.as_chat else endpoint.name, server)
    path, body = endpoint.for_engine(request)
    return path, b"".join([orjson.dumps(added)[:-1], b",", memoryview(body)[1:]])


def _require_isolation(request: PreparedRequest, endpoint: str, server: Server) -> None:
    cache = server.cache_of(endpoint)
    if cache is Cache.SHARED:
        raise _unsupported(
            f'On {endpoint}, the server of "{request.model.name}" would let others learn what you send. '
            "Its operator can see why with `llmflow doctor`."
        )
    if cache is None and endpoint in server.engine.needs_probe and server.facts.models:
        raise unavailable("no_healthy_upstream", "This model's server has not been checked yet.")


def _unsupported(reason: str) -> ApiError:
    return ApiError(400, "unsupported_endpoint", f"{reason} Use another model.", param="model")
