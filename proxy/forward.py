"""Waits for a slot and makes an attempt, until one succeeds or no other may be made."""

import logging

from proxy.call import Call
from proxy.downstream import Downstream
from proxy.relay import relay
from proxy.scheduling import Grant, Place, Reclaimed
from proxy.scheduling.evidence import Evidence
from proxy.upstream.failures import Fault, UpstreamFailure, crashes_engines

logger = logging.getLogger(__name__)


async def forward(call: Call) -> bytes:
    with call.gateway.dispatcher.place(call.caller, call.request) as place:
        return await _Attempts(call, place).run()


class _Attempts:
    _grant: Grant

    def __init__(self, call: Call, place: Place) -> None:
        self._call, self._place, self._evidence = call, place, Evidence()
        self._clock, self._metrics = call.gateway.clock, call.gateway.dispatcher.metrics
        self._waited = 0.0

    async def run(self) -> bytes:
        call = self._call
        with Downstream(call.exchange, self._answer_begins) as downstream:
            while True:
                await self._take_turn()
                started_at = self._clock()
                try:
                    return await self._attempt(downstream)
                except Reclaimed:
                    self._note_reclaim(self._clock() - started_at)
                    if call.exchange.answered:
                        raise
                except UpstreamFailure as failure:
                    self._note_failure(failure)
                    if self._evidence.crashes > 1:
                        raise crashes_engines() from None
                    if not self._may_retry(failure):
                        raise
                    call.gateway.metrics.count_retry(call.record)
                call.discard_attempt()

    async def _take_turn(self) -> None:
        waits, asked_at = self._place.ask(self._call.wanted_hold), self._clock()
        try:
            if waits:
                await self._place.wait()
        finally:
            self._note_wait(self._clock() - asked_at if waits else 0.0)
        self._grant = self._place.grant()
        self._call.exchange.response_headers[b"x-llmflow-borrowed"] = (
            b"true" if self._grant.borrowed else b"false"
        )

    async def _attempt(self, downstream: Downstream) -> bytes:
        call, grant = self._call, self._grant
        meter = await call.begin_attempt(grant)
        try:
            with self._place.attempt() as attempt:
                last_bytes = await relay(call, grant, meter, attempt, downstream)
        finally:
            call.end_attempt()
        if not call.exchange.answered:
            self._evidence.worked(grant)
        return last_bytes

    def _answer_begins(self) -> None:
        self._call.note_first_token()
        self._metrics.count_first_token(self._call.record)
        self._place.answer_began()
        # Now and not at the end, or a server on trial would run nothing else for a whole stream.
        self._evidence.worked(self._grant)

    def _note_wait(self, seconds: float) -> None:
        self._waited += seconds
        self._call.note_wait(seconds)
        self._call.exchange.response_headers[b"x-llmflow-queue-ms"] = b"%d" % round(self._waited * 1000)
        self._metrics.count_wait(self._call.record, seconds)

    def _note_reclaim(self, run_seconds: float) -> None:
        record = self._call.record
        # A stream that is cut keeps what it was sent, and pays for it.
        lost = 0.0 if self._call.exchange.answered else run_seconds * self._grant.slots
        record.reclaims += 1
        record.reclaimed_slot_ms += round(lost * 1000)
        self._metrics.count_reclaim(record, lost)

    def _note_failure(self, failure: UpstreamFailure) -> None:
        server = self._grant.server
        logger.warning("%s: %s", server.name, failure.message, extra={"request_id": self._call.record.id})
        self._evidence.failed(self._grant, failure)
        self._place.avoid(server)

    def _may_retry(self, failure: UpstreamFailure) -> bool:
        exchange = self._call.exchange
        if exchange.answered or self._evidence.failures > exchange.config.retries:
            return False
        # Waiting out a silent server a second time would only double the delay.
        return failure.fault is not Fault.TIMEOUT or self._place.has_other_server()
