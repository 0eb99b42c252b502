"""Keeps a request's answer from one attempt to the next, where the request and its servers allow that."""

import asyncio

from fairshare.servers import ServerState
from llmflow.core.config.schema import Model
from proxy.endpoints.splice import Splice
from proxy.engines import failures
from proxy.engines.kinds import LLAMACPP
from proxy.engines.resume_findings import Subject
from proxy.engines.resuming import Progress, progress_on
from proxy.engines.servers import Server
from proxy.engines.sse import EventReader
from proxy.pipeline.relay import Answer
from proxy.pipeline.running import RunningRequest
from proxy.scheduling.tickets import Assignment, TicketHolder

# How long a paused answer keeps a slot while its server is being probed, if another could go on with it.
PROBE_PATIENCE_SECONDS = 10
# How often an answer that cannot leave its server looks for one that could go on with it.
LOOK_SECONDS = 0.1


class UnfitServer(Exception):
    """The server cannot go on with this answer, which has to ask for another."""


class Pauses:
    def __init__(self, running: RunningRequest, ticket: TicketHolder) -> None:
        self._running, self._ticket = running, ticket
        self._answer: Answer | None = None
        self._splice: Splice | None = None
        self._unfit: frozenset[str] = frozenset()
        self._next_look: asyncio.TimerHandle | None = None

    @property
    def can_pause(self) -> bool:
        return self._splice is not None and self._splice.can_pause

    @property
    def can_keep(self) -> bool:
        """Whether there is an answer that the next attempt could go on with."""
        return self._splice is not None and self._splice.can_pause and self._splice.has_begun

    @property
    def kept_tokens(self) -> int:
        return self._splice.progress.kept if self._splice else 0

    @property
    def last_output_at(self) -> float:
        return self._answer.passed_at if self._answer else 0.0

    async def fit_to(self, assignment: Assignment) -> Progress | None:
        """Begins an attempt. Returns what it is to ask the engine for and go on from, if it can be paused."""
        running, server = self._running, assignment.server
        if running.is_paused and not await self._can_go_on(server):
            if running.answer_has_begun:
                self._unfit |= {server.base_url}
                raise UnfitServer
            self._discard()
        if not running.is_paused and self._ticket.may_pause:
            await self._start_on(assignment)
        return self._splice.progress if self._splice else None

    def answer(self) -> Answer:
        """The one that was paused, or a new one. Call it once the request has been fitted to its engine."""
        if self._answer is None:
            self._running.meter.reset()
            self._answer = Answer(self._running.meter, self._splice or EventReader())
        return self._answer

    def end_attempt(self) -> None:
        """The next attempt goes on with the answer if it can, and otherwise starts from nothing."""
        if not (self.can_keep and self._splice and self._answer):
            self._discard()
            return
        self._splice.rewind()
        self._running.pause()
        self._running.request.hold_answer(self._answer.size)
        self._ticket.resume(self._unfit)

    def can_move(self) -> bool:
        """Whether some server in service is known to be able to go on with the answer."""
        cluster, has_tools = self._running.parts.cluster, self._running.prepared.work.has_tools
        return self.can_keep and any(
            server.state is not ServerState.DOWN
            and server.can_resume(*self._subject, has_tools)
            and self._is_like_the_first(server)
            for server in map(cluster.servers.__getitem__, cluster.upstreams_of(self.model_now()))
        )

    def put_off_move(self) -> None:
        """Until it `can_move`. A server that has only just been added has yet to be probed."""
        self.stop_looking()
        self._ticket.answer_began(False)
        self._look_for_server()

    def stop_looking(self) -> None:
        if self._next_look:
            self._next_look.cancel()

    def model_now(self) -> Model:
        """The request's model as the latest reload has it."""
        model = self._running.prepared.model
        return self._running.parts.latest().catalogue.model(model.name) or model

    @property
    def _subject(self) -> Subject:
        return self._running.prepared.model.served_name, self._running.request.endpoint.name

    def _look_for_server(self) -> None:
        if self.can_move():
            self._ticket.answer_began(True)
        else:
            self._next_look = asyncio.get_running_loop().call_later(LOOK_SECONDS, self._look_for_server)

    def _discard(self) -> None:
        self._answer = self._splice = None
        self._unfit = frozenset()
        self._running.discard_attempt()
        self._running.request.hold_answer(0)
        self._ticket.restart()

    async def _start_on(self, assignment: Assignment) -> None:
        running, server = self._running, assignment.server
        prepared, work = running.prepared, running.prepared.work
        model = prepared.model.served_name
        if not server.can_resume(*self._subject):
            return
        is_resumable = server.engine in work.resumes_on and server.can_resume(*self._subject, work.has_tools)
        # A stream costs the gateway more. But llama.cpp may go on with a plain request that was dropped.
        is_worth_it = server.engine is LLAMACPP or (is_resumable and (assignment.borrowed or prepared.batch))
        if is_worth_it and not work.engine_streams:
            await running.make_a_stream()
        if is_resumable and work.engine_streams:
            progress = progress_on(server.engine, work.max_tokens, server.facts.context_of(model))
            # A plain request can still be started again, so the scheduler need not hear of it.
            self._splice = Splice(progress, self._ticket.answer_began if work.stream else lambda _: None)
            self._first_url, self._likeness = server.base_url, server.resumes_like(*self._subject)

    async def _can_go_on(self, server: Server) -> bool:
        has_tools = self._running.prepared.work.has_tools
        while (passed := await server.find_resume(*self._subject, has_tools, PROBE_PATIENCE_SECONDS)) is None:
            if not server.is_probing_resume(*self._subject):
                raise failures.not_checked()
            # A slow probe is no failure, so it does not use up `max_pause`. It has a bound of its own.
            if self.can_move():
                self._ticket.avoid(server)
                raise UnfitServer
        return passed and self._is_like_the_first(server)

    def _is_like_the_first(self, server: Server) -> bool:
        model = self._running.prepared.model.served_name
        # A reload may have given the name to another model, and llama.cpp answers to any name.
        is_same_model = server.base_url == self._first_url or self.model_now().served_name == model
        return is_same_model and server.resumes_like(*self._subject) == self._likeness
