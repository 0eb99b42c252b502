"""Waits for a slot and makes an attempt, until one succeeds or no other may be made."""

import contextlib
import logging

from proxy.endpoints.rewriting.adapt import adapt
from proxy.engines import failures
from proxy.engines.client import NotConnected
from proxy.engines.connection import Response
from proxy.engines.failures import Fault, UpstreamFailure
from proxy.pipeline.blame import Blame
from proxy.pipeline.interrupts import IdleTimer, Interruptible
from proxy.pipeline.refit import refit
from proxy.pipeline.relay import Relay
from proxy.pipeline.running import RunningRequest
from proxy.pipeline.stream import OutgoingStream
from proxy.scheduling.tickets import Assignment, Reclaimed, TicketHolder

logger = logging.getLogger(__name__)


class Attempts:
    _assignment: Assignment

    def __init__(self, running: RunningRequest, ticket: TicketHolder, stream: OutgoingStream) -> None:
        self._running, self._ticket, self._stream, self._blame = running, ticket, stream, Blame()
        parts = self._fitted_to = running.parts
        self._config, self._clock, self._metrics = parts.config, parts.clock, parts.dispatcher.metrics

    async def run(self) -> bytes:
        """Returns a plain answer, or the closing event of a stream."""
        running = self._running
        while True:
            await self._wait_for_slots()
            started_at = self._clock()
            try:
                return await self._attempt()
            except Reclaimed:
                self._note_reclaim(self._clock() - started_at)
                if running.answer_has_begun:
                    raise
            except UpstreamFailure as failure:
                self._note_failure(failure)
                if self._blame.crashes > 1:
                    raise failures.crashes_engines() from None
                if not self._may_retry(failure):
                    raise
                running.parts.metrics.count_retry(running.record)
            running.discard_attempt()

    async def _wait_for_slots(self) -> None:
        waits, asked_at = self._ticket.ask(self._running.wanted_hold), self._clock()
        try:
            if waits:
                await self._ticket.wait()
        finally:
            seconds = self._clock() - asked_at if waits else 0.0
            self._running.note_wait(seconds)
            self._metrics.count_wait(self._running.record, seconds)
        if self._running.parts.latest() is not self._fitted_to and self._follow_reload():
            await self._wait_for_slots()
        else:
            self._assignment = self._ticket.assignment()

    def _follow_reload(self) -> bool:
        """Says whether the request has to wait again, since its model is now another or elsewhere."""
        running, prepared = self._running, self._running.prepared
        parts = self._fitted_to = running.parts.latest()
        refit(prepared, running.request.endpoint, self._ticket.caller, parts)
        running.record.model, running.record.pool = prepared.model.name, prepared.model.pool
        return self._ticket.move(*parts.dispatcher.place_of(prepared.model))

    async def _attempt(self) -> bytes:
        running, assignment = self._running, self._assignment
        # An owner may reclaim the slots of a request that waits for a probe.
        with Interruptible() as probing:
            self._ticket.begin_attempt(probing.interrupt)
            path, body = await adapt(
                running.prepared, running.request.endpoint, assignment.server, assignment.priority
            )
        running.meter.reset()
        await running.begin_attempt(assignment)
        try:
            with Interruptible() as attempt:
                self._ticket.begin_attempt(attempt.interrupt)
                response = await self._send(path, body, attempt)
                del body  # The prepared request has its own copy.
                with contextlib.closing(response):
                    relay = Relay(response, running.meter, self._config.limits, attempt)
                    last = await relay.run(self._stream, self._begin_answer)
        except OSError as error:
            raise failures.unreachable(connected=not isinstance(error, NotConnected)) from None
        finally:
            running.end_attempt()
        if not running.answer_has_begun:
            self._blame.worked(self._assignment)
        return last

    async def _send(self, path: str, body: bytes, attempt: Interruptible) -> Response:
        seconds, assignment = self._config.limits.upstream_header_timeout, self._assignment
        with IdleTimer(seconds, lambda: attempt.interrupt(failures.timed_out(seconds))):
            return await assignment.upstream.post(path, body, assignment.priority, self._running.record.id)

    def _begin_answer(self) -> None:
        self._running.begin_answer()
        self._metrics.count_first_token(self._running.record)
        self._ticket.answer_began()
        # Now and not at the end: a breaker lets a recovering server have no other request until one works.
        self._blame.worked(self._assignment)

    def _note_reclaim(self, run_seconds: float) -> None:
        record = self._running.record
        # A stream that is cut keeps what it was sent, and pays for it.
        lost = 0.0 if self._running.answer_has_begun else run_seconds * self._assignment.slots
        record.reclaims += 1
        record.reclaimed_slot_ms += round(lost * 1000)
        self._metrics.count_reclaim(record, lost)

    def _note_failure(self, failure: UpstreamFailure) -> None:
        server = self._assignment.server
        logger.warning("%s: %s", server.name, failure.message, extra={"request_id": self._running.record.id})
        if failure.fault is Fault.UNREACHABLE:
            server.was_reached = False
        self._blame.failed(self._assignment, failure)
        self._ticket.avoid(server)

    def _may_retry(self, failure: UpstreamFailure) -> bool:
        if self._running.answer_has_begun or self._blame.failures > self._config.retries:
            return False
        # Waiting out a silent server a second time would only double the delay.
        return failure.fault is not Fault.TIMEOUT or self._ticket.has_other_server()
