"""/healthz and /metrics. They are async so that they read the gateway's state on its own event loop."""

import logging
import os
from collections.abc import Iterable
from typing import NamedTuple

from asgiref.sync import sync_to_async
from django.http import HttpResponse, HttpResponseBase, JsonResponse
from django.views.decorators.http import require_safe
from prometheus_client import REGISTRY, Metric, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from accounts import auth_failures, credentials
from llmflow.core import config
from llmflow.core.addresses import Sender, is_within, sender_of
from llmflow.core.config.secret_checks import MIN_KEY_BYTES
from llmflow.core.config.secrets import SecretError, read_secret
from llmflow.core.http import GatewayRequest, network_refusal
from proxy import runtime

logger = logging.getLogger(__name__)

METRICS_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@require_safe
async def healthz(request: GatewayRequest) -> HttpResponseBase:
    """A load balancer's check may come through a proxy that is not trusted. It gets the status alone."""
    sender, networks = _sender(request), config.current().routes.healthz.allow
    if not is_within(sender.address, networks):
        return network_refusal()
    if problem := runtime.gateway().problem():
        reason = {"reason": problem} if is_within(sender.origin, networks) else {}
        return JsonResponse({"status": "unavailable", **reason}, status=503)
    return JsonResponse({"status": "ok"})


@require_safe
async def metrics(request: GatewayRequest) -> HttpResponseBase:
    allowed = is_within(_sender(request).origin, config.current().routes.metrics.allow)
    if not allowed and not await sync_to_async(_has_metrics_token)(request):
        return network_refusal()
    await runtime.gateway().fullness.refresh()
    own = list(runtime.gateway().registry.collect())
    return HttpResponse(await sync_to_async(_page)(own), content_type=METRICS_CONTENT_TYPE)


def _sender(request: GatewayRequest) -> Sender:
    return sender_of(request.META.get("REMOTE_ADDR", ""), request.headers, config.current().trusted_proxies)


def _page(own: list[Metric]) -> bytes:
    """With several workers, counts are summed over all of them from the files that they share."""
    several = "PROMETHEUS_MULTIPROC_DIR" in os.environ
    others = (MultiProcessCollector(None) if several else REGISTRY).collect()
    families = {family.name: family for family in [*own, *others]}
    return generate_latest(_Collected(families.values()))


class _Collected(NamedTuple):
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def _has_metrics_token(request: GatewayRequest) -> bool:
    active = config.current()
    token = credentials.bearer_token(request.headers.get("authorization", ""))
    if not token or not active.metrics_token_file:
        return False
    try:
        valid = credentials.matches(token, read_secret(active.metrics_token_file, active))
    except SecretError as error:
        logger.error("cannot check the metrics token: %s", error)
        return False
    if not valid:
        auth_failures.limit.count(request.client_address, token)
    # Unlike the other secrets, this one may be short enough to guess.
    return valid and (
        len(token) >= MIN_KEY_BYTES or not auth_failures.limit.retry_after(request.client_address)
    )
