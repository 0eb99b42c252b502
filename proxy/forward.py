"""Takes a slot and makes an attempt, until one succeeds or no other may be made."""

import logging

from proxy.call import Call
from proxy.interrupts import Interruptible
from proxy.relay import relay
from proxy.scheduling import Grant
from proxy.upstream.failures import Fault, UpstreamFailure

logger = logging.getLogger(__name__)


async def forward(call: Call) -> bytes:
    dispatcher = call.gateway.dispatcher
    failed_on: set[str] = set()
    while True:
        grant = await dispatcher.acquire(call.caller, call.request, avoid=failed_on)
        try:
            return await _attempt(call, grant)
        except UpstreamFailure as failure:
            logger.warning("%s: %s", grant.target.name, failure.message, extra={"request_id": call.record.id})
            failed_on.add(grant.target.client.base_url)
            if not _may_retry(call, failure, failed_on):
                raise
            call.discard_attempt()
            call.gateway.metrics.count_retry(call.record)
        finally:
            dispatcher.release(grant)


async def _attempt(call: Call, grant: Grant) -> bytes:
    meter = await call.begin_attempt(grant)
    try:
        with Interruptible() as attempt:
            return await relay(call, grant, meter, attempt)
    finally:
        call.end_attempt()


def _may_retry(call: Call, failure: UpstreamFailure, failed_on: set[str]) -> bool:
    if call.exchange.answered or call.record.attempts > call.exchange.config.retries:
        return False
    # Waiting out a silent server a second time would only double the delay.
    return failure.fault is not Fault.TIMEOUT or call.gateway.dispatcher.has_other_server(
        call.request, failed_on
    )
