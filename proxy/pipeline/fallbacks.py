"""Gives a request to another model when its own has no server in service."""

import contextlib
from functools import partial

from accounts.callers import Caller
from fairshare.servers import ServerState
from llmflow.core.config.schema import Model
from proxy.endpoints import heavy_json
from proxy.endpoints.prepared import PreparedRequest
from proxy.endpoints.response_stream import ResponseStream
from proxy.endpoints.rewriting.model_checks import fallbacks_for
from proxy.endpoints.rewriting.prepare import prepare
from proxy.engines.failures import UpstreamFailure
from proxy.engines.servers import Server
from proxy.errors import ApiError
from proxy.pipeline.parts import Parts
from proxy.pipeline.running import RunningRequest
from proxy.pipeline.uploads import add_audio


async def fall_back(running: RunningRequest, caller: Caller, error: ApiError) -> bool:
    """Makes the request one for the next fallback that can take it. False if the error is to stand.

    Only the list of the model that was asked for counts, and each in it is tried once, so there is no loop.
    """
    failed, parts = running.prepared, running.parts.latest()
    if not failed.client_body or _has_named_its_model(running) or not _is_outage(error, failed.model, parts):
        return False
    tried = (*failed.tried_models, failed.model.name)
    asked = parts.catalogue.model(tried[0])
    for model in fallbacks_for(asked, caller, parts.catalogue) if asked else ():
        if model.name in tried or not _in_service(model, parts):
            continue
        if prepared := await _prepare_for(model, running, caller, parts):
            prepared.tried_models = tried
            running.request.hold_body(prepared.size)
            await running.take_up_fallback(prepared)
            parts.metrics.count_fallback(tried[0], model.name)
            return True
    return False


def _has_named_its_model(running: RunningRequest) -> bool:
    events = running.meter.stream_format
    return running.answer_has_begun or (isinstance(events, ResponseStream) and bool(events.head))


def _is_outage(error: ApiError, model: Model, parts: Parts) -> bool:
    if isinstance(error, UpstreamFailure):
        # A request can use up its retries on a dead server before the breaker has opened.
        return not any(server.was_reached for server in _in_service(model, parts))
    return error.code == "no_healthy_upstream"


def _in_service(model: Model, parts: Parts) -> list[Server]:
    return [
        server
        for server in map(parts.cluster.servers.__getitem__, parts.cluster.upstreams_of(model))
        if server.state is not ServerState.DOWN and model.served_name not in server.health.missing
    ]


async def _prepare_for(
    model: Model, running: RunningRequest, caller: Caller, parts: Parts
) -> PreparedRequest | None:
    """None if that model refuses it. The caller did not ask for that model, so its refusal is no answer."""
    failed, endpoint, limits = running.prepared, running.request.endpoint, parts.config.limits
    raw = failed.client_body
    given = raw, endpoint, caller, parts.catalogue, limits, parts.isolation
    rewrite = partial(prepare, *given, fallback=model, conversation_hint=running.request.conversation_hint)
    with contextlib.suppress(ApiError):
        prepared = await heavy_json.work_on(raw, rewrite, whose=caller.person)
        if endpoint.takes_audio:
            add_audio(prepared, failed.samples, parts)
        return prepared
    return None
