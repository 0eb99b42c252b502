"""The routes of the inference API. They speak ASGI directly, with no Django middleware."""

import contextlib
from collections.abc import Iterator

from llmflow.core import config
from llmflow.core.addresses import is_within
from proxy.endpoints import ENDPOINTS, error_format_for
from proxy.errors import ApiError, network_not_allowed
from proxy.gateway import Gateway
from proxy.http import cors, key_usage, model_list
from proxy.http.request import AsgiRequest, Receive, Scope, Send
from proxy.http.sink import HttpSink
from proxy.http.writers import DIRECT_WRITES, QueuedWriter
from proxy.pipeline.request import Request

# The GET routes, which the gateway answers itself.
PAGES = {model_list.PATH: model_list.describe, key_usage.PATH: key_usage.describe}


def handles(path: str) -> bool:
    return path.startswith(("/v1/", "/v2/")) or path in ENDPOINTS


async def serve(gateway: Gateway, scope: Scope, receive: Receive, send: Send) -> None:
    request = AsgiRequest(scope, receive, gateway.config)
    with _sink_for(request, scope, receive, send) as sink:
        async with gateway.pipeline.reporting_errors(request.id, sink):
            # Otherwise a client that pipelines requests and never reads would pile their answers up.
            await sink.wait_for_room()
            await _route(gateway, request, sink)


async def refuse(scope: Scope, receive: Receive, send: Send, error: ApiError) -> None:
    """Answers when there is no gateway to serve the request."""
    with _sink_for(AsgiRequest(scope, receive, config.current()), scope, receive, send) as sink:
        await sink.fail(error)


@contextlib.contextmanager
def _sink_for(request: AsgiRequest, scope: Scope, receive: Receive, send: Send) -> Iterator[HttpSink]:
    direct = scope.get("extensions", {}).get(DIRECT_WRITES)
    writer = direct["writer"] if direct else QueuedWriter(receive, send)
    sink = HttpSink(writer, error_format_for(request.path), request.id)
    # Before anything can fail, so that a page can read even the earliest refusal.
    if origins := request.config.cors.origins:
        sink.headers |= cors.headers_for(request.header(b"origin"), origins)
    try:
        yield sink
    finally:
        if not direct:
            writer.close()


async def _route(gateway: Gateway, request: AsgiRequest, sink: HttpSink) -> None:
    arrived_at, path = gateway.clock(), request.path
    if not is_within(request.client, request.config.routes.inference.allow):
        raise network_not_allowed()
    if cors.is_preflight(request):
        await cors.answer_preflight(request, sink)
    elif endpoint := ENDPOINTS.get(path):
        _require_method(request, sink, "POST")
        caller = await gateway.authenticator.authenticate(request.secret, request.client)
        asked = Request(
            id=request.id,
            endpoint=endpoint,
            read_body=request.read_body,
            arrived_at=arrived_at,
            tags=request.tags,
        )
        await gateway.pipeline.run(caller, asked, sink)
    # A model's name may itself hold slashes.
    elif describe := PAGES.get(model_list.PATH if path.startswith(f"{model_list.PATH}/") else path):
        _require_method(request, sink, "GET")
        caller = await gateway.authenticator.authenticate(request.secret, request.client)
        await sink.respond(200, await describe(gateway, request, caller))
    else:
        served = ", ".join([*ENDPOINTS, *PAGES])
        raise ApiError(404, "unknown_endpoint", f"There is no such endpoint. The gateway serves {served}.")


def _require_method(request: AsgiRequest, sink: HttpSink, method: str) -> None:
    if request.method != method:
        sink.headers[b"allow"] = method.encode()
        raise ApiError(405, "method_not_allowed", f"Use {method} on this endpoint.")
