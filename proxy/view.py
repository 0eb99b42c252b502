"""The inference API. It speaks ASGI directly: no middleware, no thread and, for a known key, no query."""

import asyncio
import logging

from accounts.callers import Caller
from llmflow.core import config
from llmflow.core.addresses import is_within
from proxy import cors
from proxy.call import Call
from proxy.endpoints import ENDPOINTS, Endpoint, dialect_for
from proxy.errors import ApiError, ClientGone, internal_error, network_not_allowed, shutting_down
from proxy.exchange import Exchange, Receive, Scope, Send
from proxy.forward import forward
from proxy.gateway import Gateway
from proxy.lookups import LOOKUPS, lookup_for
from proxy.rewrite import prepare

logger = logging.getLogger(__name__)


def handles(path: str) -> bool:
    return path.startswith(("/v1/", "/v2/")) or path in ENDPOINTS


async def serve(
    gateway: Gateway, scope: Scope, receive: Receive, send: Send, caller: Caller | None = None
) -> None:
    """The console gives a `caller`, since it knows whose key it is but not the key's secret."""
    exchange = Exchange(scope, receive, send, gateway.config, gateway.clock())
    _set_conventions(exchange)
    try:
        await _route(gateway, exchange, caller)
    except ClientGone:
        pass
    except ApiError as error:
        gateway.metrics.count_error(error)
        await exchange.fail(error)
    except asyncio.CancelledError:
        await exchange.fail(shutting_down())
        raise
    except Exception:
        logger.exception("the inference path failed", extra={"request_id": exchange.request_id})
        await exchange.fail(internal_error())


async def refuse(scope: Scope, receive: Receive, send: Send, error: ApiError) -> None:
    """Answers when there is no gateway to serve the request."""
    exchange = Exchange(scope, receive, send, config.current(), 0)
    _set_conventions(exchange)
    await exchange.fail(error)


async def infer(gateway: Gateway, exchange: Exchange, caller: Caller, endpoint: Endpoint) -> None:
    async with Call(gateway, exchange, caller, endpoint) as call:
        request = prepare(await exchange.read_body(), endpoint, caller, exchange.config, gateway.isolation)
        await call.admit(request)
        with exchange.while_connected():
            last_bytes = await forward(call)
    # Leaving the call has written its record. Only now may the client have the whole answer.
    if request.work.stream:
        await exchange.end_stream(last_bytes)
    else:
        await exchange.respond(200, last_bytes)


def _set_conventions(exchange: Exchange) -> None:
    """Comes before all else, so that the client can read even the earliest refusal."""
    exchange.speak(dialect_for(exchange.path))
    cors.allow_origin(exchange)


async def _route(gateway: Gateway, exchange: Exchange, known: Caller | None) -> None:
    if not is_within(exchange.client, exchange.config.routes.inference.allow):
        raise network_not_allowed()
    if cors.is_preflight(exchange):
        await cors.answer_preflight(exchange)
    elif endpoint := ENDPOINTS.get(exchange.path):
        _require_method(exchange, "POST")
        await infer(gateway, exchange, await _authenticate(gateway, exchange, known), endpoint)
    elif lookup := lookup_for(exchange.path):
        _require_method(exchange, "GET")
        caller = await _authenticate(gateway, exchange, known)
        await exchange.respond(200, await lookup(gateway, exchange, caller))
    else:
        served = ", ".join([*ENDPOINTS, *LOOKUPS])
        raise ApiError(404, "unknown_endpoint", f"There is no such endpoint. The gateway serves {served}.")


async def _authenticate(gateway: Gateway, exchange: Exchange, known: Caller | None) -> Caller:
    if known is None:
        return await gateway.authenticator.authenticate(exchange)
    return gateway.authenticator.let_in(known, exchange.client)


def _require_method(exchange: Exchange, method: str) -> None:
    if exchange.method != method:
        exchange.response_headers[b"allow"] = method.encode()
        raise ApiError(405, "method_not_allowed", f"Use {method} on this endpoint.")
