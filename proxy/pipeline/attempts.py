"""Waits for a slot and makes an attempt, until one succeeds or no other may be made."""

import asyncio
import contextlib
import logging
from functools import partial

from fairshare.tickets import ReclaimCause
from proxy.endpoints import heavy_json
from proxy.endpoints.rewriting.adapt import adapt
from proxy.endpoints.rewriting.added_limit import makes_room
from proxy.engines import failures
from proxy.engines.client import NotConnected, OwnShortage
from proxy.engines.failures import Fault, UpstreamFailure
from proxy.engines.kinds import LLAMACPP
from proxy.errors import ApiError
from proxy.pipeline.interrupts import IdleTimer, Interruptible, without_frames
from proxy.pipeline.pauses import Pauses, UnfitServer
from proxy.pipeline.refit import refit
from proxy.pipeline.relay import Relay
from proxy.pipeline.retries import Retries
from proxy.pipeline.running import RunningRequest
from proxy.pipeline.stream import OutgoingStream
from proxy.scheduling.tickets import Assignment, Reclaimed, TicketHolder

logger = logging.getLogger(__name__)


class Attempts:
    _assignment: Assignment

    def __init__(self, running: RunningRequest, ticket: TicketHolder, stream: OutgoingStream) -> None:
        self._running, self._ticket, self._stream = running, ticket, stream
        self._pauses, self._retries = Pauses(running, ticket), Retries(running, ticket)
        parts = self._fitted_to = running.parts
        self._config, self._clock, self._metrics = parts.config, parts.clock, parts.dispatcher.metrics

    async def run(self) -> bytes:
        """Returns a plain answer, or the closing event of a stream."""
        running, pauses = self._running, self._pauses
        while True:
            await self._wait_for_slots()
            self._started_at, self._has_output, failure = self._clock(), False, None
            try:
                return await self._attempt()
            except Reclaimed as reclaim:
                self._note_reclaim(reclaim)
                if running.answer_has_begun and not pauses.can_keep:
                    raise
                without_frames(reclaim)
            except UpstreamFailure as error:
                if not self._survives(error):
                    raise
                failure = without_frames(error)
            except UnfitServer as error:
                without_frames(error)
            except ApiError as refusal:
                has_begun = running.answer_has_begun or running.is_paused
                if has_begun or not makes_room(running.prepared, self._assignment.server, refusal):
                    raise
                without_frames(refusal)
            pauses.end_attempt()
            if failure and (delay := self._retries.delay_after(failure)):
                delayed_at = self._clock()
                await self._ticket.delay(delay)
                running.note_wait(self._clock() - delayed_at)

    async def _wait_for_slots(self) -> None:
        running = self._running
        waits, asked_at = self._ticket.ask(running.wanted_hold), self._clock()
        try:
            if waits:
                if self._config.limits.heartbeat_in_queue and running.prepared.work.stream:
                    self._stream.start_heartbeats(running.meter.stream_format.heartbeat)
                await self._ticket.wait()
        finally:
            seconds = self._clock() - asked_at if waits else 0.0
            running.note_wait(seconds)
            if not running.is_paused:
                if waits:
                    running.record.waited_for = self._ticket.waited_for
                self._metrics.count_wait(running.record, seconds)
        if running.parts.latest() is not self._fitted_to and await self._follow_reload():
            await self._wait_for_slots()
        else:
            self._assignment = self._ticket.assignment()

    async def _follow_reload(self) -> bool:
        """Says whether the request has to wait again, since its model is now another or elsewhere."""
        running, prepared = self._running, self._running.prepared
        parts = self._fitted_to = running.parts.latest()
        if running.is_paused:
            # Its model, salt and price were fixed by its first token. Only the model's place can change.
            return self._ticket.move(*parts.dispatcher.place_of(self._pauses.model_now()))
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
            progress = await self._pauses.fit_to(assignment)
            server, priority = assignment.server, assignment.priority
            pin = assignment.engine_slot, assignment.may_reuse
            path, body = await adapt(
                running.prepared, running.request.endpoint, server, priority, person, progress, *pin
            )
            await running.parts.open_requests.confirm(running.request.id)
        if model in health.missing:
            raise failures.wrong_model()
        answer, on_first_output = self._pauses.answer(), partial(self._on_first_output, running.is_paused)
        await running.begin_attempt(assignment)
        request_id, sent_at = running.record.id, self._clock()
        health.running[request_id] = sent_at, model
        try:
            with Interruptible() as attempt:
                self._ticket.begin_attempt(partial(self._on_reclaim, attempt))
                response = await assignment.upstream.post(
                    path, body, assignment.priority, request_id, running.prepared.content_type
                )
                del body  # The prepared request has its own copy.
                with contextlib.closing(response):
                    seconds = limits.upstream_header_timeout
                    with IdleTimer(seconds, lambda: attempt.interrupt(failures.timed_out(seconds))):
                        await response.wait_for_headers()
                    relay = Relay(response, answer, limits, attempt, health, running.request.hold_answer)
                    last = await relay.run(self._stream, on_first_output, person)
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
            self._pauses.stop_looking()
        # A tokenizer answers even while the engine behind it has stalled.
        if not running.prepared.work.free:
            self._note_prompt_read()
            health.output_at = self._clock()
            if not running.answer_has_begun:
                self._retries.blame.worked(assignment)
        return last

    def _on_reclaim(self, attempt: Interruptible, reclaim: Exception) -> None:
        is_move = isinstance(reclaim, Reclaimed) and reclaim.cause is ReclaimCause.MOVE
        if is_move and not self._pauses.can_move():
            # Its server is still answering, and would not take it back.
            self._pauses.put_off_move()
        elif not self._running.meter.done:
            attempt.interrupt(reclaim)

    def _note_prompt_read(self) -> None:
        if self._running.prepared.engine is LLAMACPP and self._running.prepared.salt and not self._has_output:
            self._ticket.prompt_was_read()

    def _on_first_output(self, is_resumed: bool) -> None:
        self._note_prompt_read()
        running, self._has_output = self._running, True
        if is_resumed:
            self._lose_slot_time(since=self._started_at)
        if not running.prepared.work.stream:
            if self._pauses.can_pause:
                self._ticket.answer_began(True)
            return
        if not is_resumed:
            running.begin_answer()
            self._metrics.count_first_token(running.record)
        self._ticket.answer_began(self._pauses.can_pause)
        # Now and not at the end: a breaker lets a recovering server have no other request until one works.
        self._retries.blame.worked(self._assignment)

    def _note_reclaim(self, reclaim: Reclaimed) -> None:
        record, pauses = self._running.record, self._pauses
        if reclaim.cause is ReclaimCause.MOVE:
            record.moves += 1
        else:
            record.reclaims += 1
            record.pauses += pauses.can_keep
            self._metrics.count_reclaim(record)
        if pauses.can_keep:
            self._lose_slot_time(since=max(self._started_at, pauses.last_output_at))
        # A stream that is cut keeps what it was sent, and pays for it.
        elif not self._running.answer_has_begun:
            self._lose_slot_time(since=self._started_at)

    def _survives(self, failure: UpstreamFailure) -> bool:
        """Notes the failure, and says whether another attempt is to follow."""
        server, running, pauses, retries = self._assignment.server, self._running, self._pauses, self._retries
        # The engine's own words may quote the request.
        what = f"the engine is {failure.fault.name.lower()}" if failure.quotes_request else failure.message
        logger.warning("%s: %s", server.name, what, extra={"request_id": running.record.id})
        if failure.fault.kind == "unreachable":
            server.was_reached = False
        if pauses.can_keep:
            retries.note_progress(pauses.kept_tokens)
        retries.note_failure(self._assignment, failure)
        if pauses.can_keep:
            survives = retries.may_go_on(failure)
        else:
            survives = retries.may_start_again(self._assignment, failure, self._clock() - self._started_at)
        if survives and pauses.can_keep and self._has_output:
            running.record.moves += 1
            self._lose_slot_time(since=pauses.last_output_at)
        elif survives:
            running.parts.metrics.count_retry(running.record, has_joined=bool(server.joined))
        return survives

    def _lose_slot_time(self, since: float) -> None:
        lost = (self._clock() - since) * self._assignment.slots
        self._running.record.reclaimed_slot_ms += round(lost * 1000)


def _fault_of(error: OSError) -> Fault:
    if not isinstance(error, NotConnected):
        return Fault.CUT
    return Fault.SLOW_CONNECTION if isinstance(error.__cause__, TimeoutError) else Fault.REFUSED_CONNECTION


def _ends_a_wait(error: BaseException) -> bool:
    """Whether the attempt was given up, rather than answered with an error."""
    if isinstance(error, UpstreamFailure):
        return error.fault is Fault.TIMEOUT
    return isinstance(error, asyncio.CancelledError | Reclaimed)
