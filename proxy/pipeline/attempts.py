"""Waits for a slot and makes an attempt, until one succeeds or no other may be made."""

import asyncio
import contextlib
import logging
import random
from functools import partial

from proxy.endpoints import heavy_json
from proxy.endpoints.rewriting.adapt import adapt
from proxy.endpoints.rewriting.added_limit import makes_room
from proxy.engines import failures
from proxy.engines.client import NotConnected, OwnShortage
from proxy.engines.failures import Fault, UpstreamFailure
from proxy.errors import ApiError
from proxy.pipeline.blame import Blame
from proxy.pipeline.interrupts import IdleTimer, Interruptible, without_frames
from proxy.pipeline.refit import refit
from proxy.pipeline.relay import Relay
from proxy.pipeline.running import RunningRequest
from proxy.pipeline.stream import OutgoingStream
from proxy.scheduling.tickets import Assignment, Reclaimed, TicketHolder

logger = logging.getLogger(__name__)

# Before a retry on the same server. Each further pause is twice as long.
FIRST_PAUSE_SECONDS = 0.4
MAX_PAUSE_SECONDS = 5
# A 500 that took this long has cost work, which would be lost again if the request is its cause.
COSTLY_SECONDS = 1
_NEED_TIME = (Fault.BUSY, Fault.UNAVAILABLE, Fault.REFUSED_CONNECTION, Fault.SLOW_CONNECTION)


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
            except Reclaimed as reclaim:
                self._note_reclaim(self._clock() - started_at)
                if running.answer_has_begun:
                    raise
                without_frames(reclaim)
                pause = 0.0
            except UpstreamFailure as failure:
                self._note_failure(failure)
                if self._blame.crashes > 1:
                    raise failures.crashes_engines() from None
                if not self._may_retry(failure, self._clock() - started_at):
                    raise
                running.parts.metrics.count_retry(running.record)
                without_frames(failure)
                pause = self._pause_after(failure)
            except ApiError as refusal:
                if running.answer_has_begun or not makes_room(
                    running.prepared, self._assignment.server, refusal
                ):
                    raise
                without_frames(refusal)
                pause = 0.0
            running.discard_attempt()
            running.request.hold_answer(0)
            if pause:
                paused_at = self._clock()
                await self._ticket.delay(pause)
                running.note_wait(self._clock() - paused_at)

    async def _wait_for_slots(self) -> None:
        waits, asked_at = self._ticket.ask(self._running.wanted_hold), self._clock()
        try:
            if waits:
                await self._ticket.wait()
        finally:
            seconds = self._clock() - asked_at if waits else 0.0
            self._running.note_wait(seconds)
            if waits:
                self._running.record.waited_for = self._ticket.waited_for
            self._metrics.count_wait(self._running.record, seconds)
        if self._running.parts.latest() is not self._fitted_to and await self._follow_reload():
            await self._wait_for_slots()
        else:
            self._assignment = self._ticket.assignment()

    async def _follow_reload(self) -> bool:
        """Says whether the request has to wait again, since its model is now another or elsewhere."""
        running, prepared = self._running, self._running.prepared
        parts = self._fitted_to = running.parts.latest()
        caller = self._ticket.caller
        work = partial(refit, prepared, running.request.endpoint, caller, parts)
        await heavy_json.work_on(prepared.body, work, whose=caller.person)
        running.record.model, running.record.pool = prepared.model.name, prepared.model.pool
        return self._ticket.move(*parts.dispatcher.place_of(prepared.model))

    async def _attempt(self) -> bytes:
        running, assignment, limits = self._running, self._assignment, self._config.limits
        health, model = assignment.server.health, running.prepared.model.served_name
        person = self._ticket.caller.person
        # An owner may reclaim the slots of a request that waits for a probe.
        with Interruptible() as probing:
            self._ticket.begin_attempt(probing.interrupt)
            path, body = await adapt(
                running.prepared, running.request.endpoint, assignment.server, assignment.priority, person
            )
            await running.parts.open_requests.confirm(running.request.id)
        if model in health.missing:
            raise failures.wrong_model()
        running.meter.reset()
        await running.begin_attempt(assignment)
        request_id, sent_at = running.record.id, self._clock()
        health.running[request_id] = sent_at, model
        try:
            with Interruptible() as attempt:
                self._ticket.begin_attempt(attempt.interrupt)
                response = await assignment.upstream.post(path, body, assignment.priority, request_id)
                del body  # The prepared request has its own copy.
                with contextlib.closing(response):
                    seconds = limits.upstream_header_timeout
                    with IdleTimer(seconds, lambda: attempt.interrupt(failures.timed_out(seconds))):
                        await response.wait_for_headers()
                    relay = Relay(
                        response, running.meter, limits, attempt, health, running.request.hold_answer
                    )
                    last = await relay.run(self._stream, self._begin_answer, person)
        except OwnShortage as error:
            logger.error("%s; raise its limit on open files", error, extra={"request_id": request_id})
            raise failures.own_shortage() from None
        except OSError as error:
            raise failures.unreachable(_fault_of(error)) from None
        except BaseException as error:
            if _ends_a_wait(error) and not self._stream.is_full:
                health.left_unanswered(model, sent_at)
            raise
        finally:
            del health.running[request_id]
            running.end_attempt()
        # A tokenizer answers even while the engine behind it has stalled.
        if not running.prepared.work.free:
            health.output_at = self._clock()
            if not running.answer_has_begun:
                self._blame.worked(assignment)
        return last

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
        self._metrics.count_reclaim(record)

    def _note_failure(self, failure: UpstreamFailure) -> None:
        server, running = self._assignment.server, self._running
        # The engine's own words may quote the request.
        what = f"the engine is {failure.fault.name.lower()}" if failure.quotes_request else failure.message
        logger.warning("%s: %s", server.name, what, extra={"request_id": running.record.id})
        if failure.fault.kind == "unreachable":
            server.was_reached = False
        self._blame.failed(server, running.prepared.model.served_name, failure)
        self._ticket.avoid(server)

    def _may_retry(self, failure: UpstreamFailure, run_seconds: float) -> bool:
        if self._running.answer_has_begun or self._blame.failures > self._config.retries:
            return False
        if failure.fault is Fault.TIMEOUT and failure.status == 504 and self._is_too_long():
            return False
        if failure.fault is Fault.ERROR and run_seconds >= COSTLY_SECONDS:
            return len(self._blame.suspected) == 1 and self._ticket.has_other_server()
        # Asking the same server again would only double the delay, or bring the same answer.
        return failure.fault not in (Fault.TIMEOUT, Fault.WRONG_MODEL) or self._ticket.has_other_server()

    def _is_too_long(self) -> bool:
        """Whether a plain request ran out of time on a server that was answering others to the end."""
        lately = min(self._config.limits.upstream_header_timeout / 4, self._config.health.interval)
        health = self._assignment.server.health
        return not self._running.prepared.work.stream and health.had_output_within(lately)

    def _pause_after(self, failure: UpstreamFailure) -> float:
        if self._ticket.has_other_server():
            return 0.0
        first = FIRST_PAUSE_SECONDS if failure.fault in _NEED_TIME else FIRST_PAUSE_SECONDS / 10
        # Spread, so that requests that were refused together do not return together.
        growing = first * 2 ** min(self._blame.failures - 1, 10) * random.uniform(1, 1.5)
        return min(max(growing, failure.pause or 0), MAX_PAUSE_SECONDS)


def _fault_of(error: OSError) -> Fault:
    if not isinstance(error, NotConnected):
        return Fault.CUT
    return Fault.SLOW_CONNECTION if isinstance(error.__cause__, TimeoutError) else Fault.REFUSED_CONNECTION


def _ends_a_wait(error: BaseException) -> bool:
    """Whether the attempt was given up, rather than answered with an error."""
    if isinstance(error, UpstreamFailure):
        return error.fault is Fault.TIMEOUT
    return isinstance(error, asyncio.CancelledError | Reclaimed)
