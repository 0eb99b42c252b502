"""The routes of the inference API. They speak ASGI directly, with no Django middleware."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from accounts.callers import Caller
from llmflow.core import config
from llmflow.core.addresses import is_within
from llmflow.core.db.queries import DatabaseUnavailable
from proxy.endpoints import ALL_ENDPOINTS, error_format_for
from proxy.endpoints.error_formats import ErrorFormat
from proxy.endpoints.messages import ANTHROPIC
from proxy.endpoints.tokenizer_info import TOKENIZER_INFO
from proxy.errors import (
    ApiError,
    KeyRefused,
    invalid,
    network_not_allowed,
    no_websocket,
    unavailable,
    unknown_endpoint,
)
from proxy.gateway import Gateway
from proxy.http import batches, cors, files, joining, key_usage, litellm, model_list, routes
from proxy.http.request import AsgiRequest, Receive, Scope, Send
from proxy.http.sink import HttpSink
from proxy.http.writers import DIRECT_WRITES, QueuedWriter
from proxy.pipeline.request import Request

# The routes of what the gateway stores. Each checks the method itself.
_STORED = {routes.FILES: files.answer, routes.BATCHES: batches.answer}


def handles(path: str) -> bool:
    if path.startswith(("/v1/", "/v2/", "/models/")) or path == "/v1":
        return True
    return path in litellm.HEALTH_PATHS or routes.find(path) is not None


async def serve(gateway: Gateway, scope: Scope, receive: Receive, send: Send) -> None:
    request = AsgiRequest(scope, receive, gateway.config)
    with _sink_for(request, scope, receive, send) as sink:
        async with gateway.pipeline.reporting_errors(request.id, sink):
            await _route(gateway, request, sink)


async def serve_with(
    gateway: Gateway,
    scope: Scope,
    receive: Receive,
    send: Send,
    answer: Callable[[AsgiRequest, HttpSink], Awaitable[None]],
) -> None:
    """For an upload or a download of the console's. `answer` has to find out who is asking."""
    request = AsgiRequest(scope, receive, gateway.config)
    with _sink_for(request, scope, receive, send) as sink:
        async with gateway.pipeline.reporting_errors(request.id, sink):
            with _using_stored(request):
                await answer(request, sink)


@contextlib.contextmanager
def _using_stored(request: AsgiRequest) -> Iterator[None]:
    if not request.config.batches.enabled:
        raise unknown_endpoint("The gateway's operator has switched files and batches off.")
    try:
        yield
    except DatabaseUnavailable:
        raise unavailable("database_unavailable", "The gateway cannot reach its files and batches.") from None


async def serve_joining(gateway: Gateway, scope: Scope, receive: Receive, send: Send) -> None:
    request = AsgiRequest(scope, receive, gateway.config)
    with _sink_for(request, scope, receive, send) as sink:
        async with gateway.pipeline.reporting_errors(request.id, sink):
            await joining.answer(gateway, request, sink)


async def refuse(scope: Scope, receive: Receive, send: Send, error: ApiError) -> None:
    """Answers a request that gets no further, on any path."""
    with _sink_for(AsgiRequest(scope, receive, config.current()), scope, receive, send) as sink:
        await sink.fail(error)


@contextlib.contextmanager
def _sink_for(request: AsgiRequest, scope: Scope, receive: Receive, send: Send) -> Iterator[HttpSink]:
    direct = scope.get("extensions", {}).get(DIRECT_WRITES)
    writer = direct["writer"] if direct else QueuedWriter(receive, send)
    sink = HttpSink(writer, _error_format(request), request)
    # Before anything can fail, so that a page can read even the earliest refusal.
    if (origins := request.config.cors.origins) and handles(request.path):
        sink.headers |= cors.headers_for(request.header(b"origin"), origins)
    try:
        yield sink
    finally:
        if not direct:
            writer.close()


def _error_format(request: AsgiRequest) -> ErrorFormat:
    path = routes.canonical(request.path)
    if path == routes.MODELS and model_list.is_for_anthropic(request):
        return ANTHROPIC
    return error_format_for(path)


async def _route(gateway: Gateway, request: AsgiRequest, sink: HttpSink) -> None:
    arrived_at = gateway.clock()
    if not is_within(request.client, request.config.routes.inference.allow):
        raise network_not_allowed()
    if cors.is_preflight(request):
        await cors.answer_preflight(request, sink)
        return
    if request.asks_for_websocket:
        raise no_websocket()
    if not (route := routes.find(request.path)):
        await _answer_without_key(gateway, request, sink)
        return
    endpoint = ALL_ENDPOINTS.get(route.path)
    if route.path not in _STORED:
        sink.require_method("POST" if endpoint else "GET")
    try:
        caller = await gateway.authenticator.authenticate(request.secret, request.client, request.header)
    except KeyRefused as refusal:
        name = endpoint.name if endpoint else route.path.rpartition("/")[2]
        gateway.pipeline.record_refusal(refusal, request.id, name)
        raise
    request.belongs_to(caller)
    await _answer(gateway, request, sink, route, caller, arrived_at)


async def _answer(
    gateway: Gateway,
    request: AsgiRequest,
    sink: HttpSink,
    route: routes.Route,
    caller: Caller,
    arrived_at: float,
) -> None:
    endpoint = ALL_ENDPOINTS.get(route.path)
    model = route.model and _model_name(route.model, caller, gateway)
    if route.path == routes.MODELS:
        await sink.respond(200, model_list.describe(gateway, request, caller, model, is_entry=route.is_entry))
    elif route.path == routes.USAGE:
        await sink.respond(200, await key_usage.describe(gateway, request, caller))
    elif route.path == routes.KEY_INFO:
        await sink.respond(200, await litellm.key_info(gateway, request, caller))
    elif route.path in _STORED:
        with _using_stored(request):
            await _STORED[route.path](gateway, request, sink, caller, route.rest)
    elif endpoint or model:
        asked = Request(
            id=request.id,
            endpoint=endpoint or TOKENIZER_INFO,
            read_body=request.read_body if endpoint else partial(_no_fields, request),
            arrived_at=arrived_at,
            tags=request.tags,
            client=request.client,
            url_model=model,
            conversation_hint=request.conversation_hint,
        )
        if asked.endpoint.takes_audio:
            asked.content_type = request.header(b"content-type")
            asked.read_body = partial(request.read_body, request.config.limits.max_audio_bytes)
        await gateway.pipeline.run(caller, asked, sink)
    else:
        raise invalid("model", f"This needs a model's own base URL: GET /models/NAME{route.path}.")


async def _answer_without_key(gateway: Gateway, request: AsgiRequest, sink: HttpSink) -> None:
    if request.path not in litellm.HEALTH_PATHS:
        raise unknown_endpoint(
            "A client's base URL is the gateway's address and /v1, with nothing after it. "
            f"The gateway serves {', '.join(routes.PATHS)}."
        )
    sink.require_method("GET")
    await sink.respond(*litellm.health(gateway, request.path))


def _model_name(written: str, caller: Caller, gateway: Gateway) -> str:
    """Drops each /v1 and slash from the end, unless it is a part of the model's name."""
    while (shorter := written.removesuffix("/v1" if written.endswith("/v1") else "/")) not in (written, ""):
        if (model := gateway.catalogue.model(written)) and caller.may_use(model.name):
            break
        written = shorter
    return written


async def _no_fields(request: AsgiRequest) -> bytes:
    # Left unread, the empty body of a GET would be taken for the client's leaving.
    await request.read_body()
    return b"{}"
