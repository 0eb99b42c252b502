"""Gives each Django request an ID and a client address, keeps out barred networks, and counts it."""

from collections.abc import Awaitable, Callable
from typing import Any, cast

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.db import InterfaceError, OperationalError
from django.http import HttpRequest, HttpResponseBase
from django_prometheus.middleware import PrometheusAfterMiddleware

from accounts.api.errors import database_unavailable
from accounts.scim import errors as scim_errors
from llmflow.core import config
from llmflow.core.addresses import client_address, is_within
from llmflow.core.http import WRONG_NETWORK, GatewayRequest, network_refusal
from llmflow.core.request_ids import new_request_id

# The views of these paths apply their own `routes` block, in place of `routes.admin`.
MONITORING_PATHS = {"/healthz", "/metrics"}
SCIM_PREFIX = "/scim/v2/"


class RequestOriginMiddleware:
    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self.get_response = get_response
        self.is_async = iscoroutinefunction(get_response)
        if self.is_async:
            markcoroutinefunction(self)

    def __call__(self, request: HttpRequest) -> HttpResponseBase | Awaitable[HttpResponseBase]:
        request = cast(GatewayRequest, request)
        if self.is_async:
            return self._call_async(request)
        return _with_request_id(request, _check_origin(request) or self.get_response(request))

    async def _call_async(self, request: GatewayRequest) -> HttpResponseBase:
        return _with_request_id(request, _check_origin(request) or await self.get_response(request))

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponseBase | None:
        return database_unavailable(error) if isinstance(error, OperationalError | InterfaceError) else None


class MetricsMiddleware(PrometheusAfterMiddleware):
    def label_metric(self, metric: Any, request: HttpRequest, response: Any = None, **labels: str) -> Any:
        """django-prometheus labels its latencies with the raw method, and a client can invent any number."""
        if "method" in labels:
            labels["method"] = self._method(request)
        return super().label_metric(metric, request, response, **labels)


def _check_origin(request: GatewayRequest) -> HttpResponseBase | None:
    active, peer = config.current(), request.META.get("REMOTE_ADDR", "")
    request.request_id = new_request_id()
    request.client_address = client_address(peer, request.headers, active.trusted_proxies)
    if request.path in MONITORING_PATHS or is_within(request.client_address, active.routes.admin.allow):
        return None
    if f"{request.path}/".startswith(SCIM_PREFIX):
        return scim_errors.error_response(403, WRONG_NETWORK)
    return network_refusal()


def _with_request_id(request: GatewayRequest, response: HttpResponseBase) -> HttpResponseBase:
    response["X-Request-Id"] = request.request_id
    return response
