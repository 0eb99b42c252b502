"""One request's ticket in its pool's queue, from its first wait to the end of its last attempt."""

import asyncio
import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from accounts.callers import Caller
from fairshare.servers import ServerState
from fairshare.tickets import Decision, Dispatch, Reason, Reclaim, ReclaimCause, Refusal, Ticket
from proxy.endpoints.prepared import PreparedRequest
from proxy.engines.client import UpstreamClient
from proxy.engines.servers import Server
from proxy.errors import ApiError, shutting_down, unavailable
from proxy.scheduling.metrics import QueueMetrics
from proxy.scheduling.queue import PoolQueue, WantedHold

# A client may ask for any number, and the other replicas must be able to read it.
MAX_TOKENS = 10**12


@dataclass(slots=True)
class Assignment:
    """The server, priority and slots for one attempt."""

    upstream: UpstreamClient
    priority: int
    borrowed: bool
    server: Server
    slots: int
    trial: bool
    # As in `Dispatch`.
    engine_slot: int | None = None
    may_reuse: bool = False


class Reclaimed(ApiError):
    """The attempt has to give up its slots. A client hears of it only if its answer cannot go on."""

    def __init__(self, cause: ReclaimCause) -> None:
        self.cause = cause
        message = (
            "This stream ran on borrowed capacity, and its owner needed it back. Send the request again."
        )
        super().__init__(503, "reclaimed", message, retry_after=1)


@dataclass(frozen=True, slots=True)
class _ServersExcept(Collection[str]):
    """A view, so that it includes the servers that a reload adds to the model."""

    servers: Collection[str]
    excluded: frozenset[str]

    def __contains__(self, url: object) -> bool:
        return url in self.servers and url not in self.excluded

    def __iter__(self) -> Iterator[str]:
        return (url for url in self.servers if url not in self.excluded)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class TicketHolder:
    """Leaving the block gives up whatever the request holds or waits for."""

    def __init__(
        self,
        queue: PoolQueue,
        upstreams: Mapping[str, UpstreamClient],
        caller: Caller,
        request: PreparedRequest,
        endpoint: str,
        metrics: QueueMetrics,
    ) -> None:
        self._queue, self._upstreams, self._metrics = queue, upstreams, metrics
        self.caller = caller
        self._ticket = Ticket(
            org=queue.names.first("org", caller.org),
            team=queue.names.first("team", caller.team),
            person=caller.person,
            servers=upstreams,
            slots=request.work.sequences,
            batch=request.batch,
            is_line=request.is_line,
            size=request.size,
            streams=request.work.stream,
            tokens=min(request.expected_tokens, MAX_TOKENS),
            resumable=bool(request.work.resumes_on) and self._all_resume(request, endpoint),
            prompt_tokens=request.prompt_estimate,
            conversation=request.conversation,
            computes=not request.work.free,
        )
        work = request.work
        # An engine chooses the slots of further sequences by itself.
        self._pinning_salt = request.salt if work.generates and work.sequences == 1 else None
        self._unfit: frozenset[str] = frozenset()
        if len(upstreams) > 1:
            self._avoid_doubtful_servers(request.model.served_name)
        self._decision: Dispatch | Refusal | None = None
        self._decided: asyncio.Future[None] | None = None
        self._interrupt: Callable[[Exception], None] | None = None
        self._reclaim: Reclaim | None = None
        self._has_asked_ahead = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # It leads back to the request, and the cycle would keep its body.
        self._interrupt = None
        self._queue.finish(self._ticket)

    def move(self, queue: PoolQueue, upstreams: Mapping[str, UpstreamClient]) -> bool:
        """Follows its model to a new name or pool. Says whether it did, and so has to `ask` again."""
        if upstreams is self._upstreams:
            return False
        self.__exit__()
        if queue is not self._queue:
            self._ticket.arrival = 0
        self._queue, self._upstreams = queue, upstreams
        self._exclude(self._unfit)
        return True

    def ask(self, wanted_hold: WantedHold) -> bool:
        """Asks for slots, giving up any that it holds. Says whether it has to `wait`."""
        if self._must_stop:
            raise shutting_down()
        if not self._has_asked_ahead:
            self.ask_ahead(wanted_hold)
        self._has_asked_ahead = False
        return self._decision is None

    def ask_ahead(self, wanted_hold: WantedHold) -> None:
        """Asks now in place of the next `ask`, which can save a round trip."""
        self._decision, self._reclaim, self._has_asked_ahead = None, None, True
        if self._pinning_salt:
            self._offer_to_be_pinned(self._pinning_salt)
        self._queue.submit(self._ticket, self._on_decision, wanted_hold)

    async def wait(self) -> None:
        self._decided = asyncio.get_running_loop().create_future()
        await self._decided

    @property
    def waited_for(self) -> str:
        """A `WaitCause`, or nothing if it has not had to wait. Known once the wait has ended."""
        return self._ticket.waited_for

    async def delay(self, seconds: float) -> None:
        """Keeps its slots meanwhile, or the next waiter would be sent to a server that has just said no.

        A reclaim or a stop ends the delay.
        """
        if not (self._reclaim or self._must_stop):
            self._decided = asyncio.get_running_loop().create_future()
            await asyncio.wait([self._decided], timeout=seconds)

    def assignment(self) -> Assignment:
        """The scheduler's decision. If that is a refusal, it is raised."""
        decision = self._decision
        assert decision is not None
        # Whatever the decision: a waiter that leaves may free slots for one that has yet to wake.
        if self._must_stop:
            raise shutting_down()
        if isinstance(decision, Refusal):
            org = self._queue.names.current("org", self._ticket.org)
            self._metrics.count_refusal(self._queue.name, org, decision.reason)
            raise _refusal(decision.reason)
        if decision.server not in self._upstreams:  # A reload took it away while this task was waking.
            raise _refusal(Reason.NO_SERVER)
        upstream, server = self._upstreams[decision.server], self._queue.servers[decision.server]
        # A server that works for the other replicas may still be on trial here.
        trial = decision.trial or server.state is ServerState.TRIAL
        pin = decision.engine_slot, decision.may_reuse
        return Assignment(upstream, decision.priority, decision.borrowed, server, decision.slots, trial, *pin)

    def begin_attempt(self, interrupt: Callable[[Exception], None]) -> None:
        """From now on, a reclaim calls `interrupt` with `Reclaimed`."""
        if self._must_stop:
            raise shutting_down()
        if self._reclaim:
            raise Reclaimed(self._reclaim.cause)
        self._interrupt = interrupt

    @property
    def may_pause(self) -> bool:
        return self._queue.settings.pause_streams

    @property
    def max_pause(self) -> float:
        return self._queue.settings.max_pause

    def answer_began(self, pausable: bool = False) -> None:
        """Call it again when `pausable` changes, before the client gets the bytes that change it."""
        # A reclaim that has not yet been carried out is called off: the scheduler chooses again.
        self._reclaim = None
        self._queue.answer_began(self._ticket, pausable)

    def prompt_was_read(self) -> None:
        """Call it at most once in an attempt, and before `answer_began`."""
        self._queue.prompt_was_read(self._ticket)

    def resume(self, unfit: Collection[str]) -> None:
        """The next attempt goes on with the answer, on any of the model's servers but these."""
        self._ticket.paused = True
        self._exclude(unfit)

    def restart(self) -> None:
        """The next attempt starts again from nothing, on any of the model's servers."""
        self._ticket.paused = False
        self._exclude(())

    def avoid(self, server: Server) -> None:
        self._ticket.avoid = {*self._ticket.avoid, server.base_url}

    def avoid_none(self) -> None:
        self._ticket.avoid = ()

    def has_other_server(self) -> bool:
        untried = set(self._ticket.servers).difference(self._ticket.avoid)
        return any(self._queue.servers[url].state is not ServerState.DOWN for url in untried)

    @property
    def _must_stop(self) -> bool:
        """An answer that has begun may go on while the gateway stops, as it would if it were running."""
        return self._queue.is_stopping and not self._ticket.paused

    def _exclude(self, urls: Collection[str]) -> None:
        self._unfit = frozenset(urls)
        self._ticket.servers = _ServersExcept(self._upstreams, self._unfit) if urls else self._upstreams

    def _all_resume(self, request: PreparedRequest, endpoint: str) -> bool:
        """Only `reclaimable_slots` needs to know this before a server is chosen."""
        if not self._queue.settings.reclaimable_slots:
            return True
        return all(
            server.engine in request.work.resumes_on
            and server.can_resume(request.model.served_name, endpoint, request.work.has_tools)
            for server in map(self._queue.servers.__getitem__, self._upstreams)
            if server.state is not ServerState.DOWN
        )

    def _offer_to_be_pinned(self, salt: str) -> None:
        ticket, servers = self._ticket, self._queue.servers
        ticket.engine_slots = {
            url: servers[url].own_slots
            for url in self._upstreams
            if url in servers and servers[url].own_slots
        }
        if ticket.engine_slots:
            # It may go through Redis, where the salt itself has no place.
            ticket.cache_scope = hashlib.blake2b(salt.encode(), digest_size=16).hexdigest()

    def _avoid_doubtful_servers(self, model: str) -> None:
        for url in self._upstreams:
            server = self._queue.servers[url]
            if server.health.is_suspect or model in server.health.missing:
                self.avoid(server)

    def _on_decision(self, decision: Decision) -> None:
        if isinstance(decision, Reclaim):
            self._reclaim = decision
            # Not at once: this may be the victim's own task, which cannot be interrupted while it runs.
            asyncio.get_running_loop().call_soon(self._stop_attempt)
        else:
            self._decision = decision
        if self._decided and not self._decided.done():
            self._decided.set_result(None)

    def _stop_attempt(self) -> None:
        if self._reclaim and self._interrupt:
            self._interrupt(Reclaimed(self._reclaim.cause))


def _refusal(reason: Reason) -> ApiError:
    if reason is Reason.SHED:
        message = (
            "The queue is full, and you have the most in it for your share. Send fewer requests at once."
        )
        return ApiError(429, "queue_full", message, retry_after=5)
    if reason is Reason.TIMEOUT:
        return unavailable("queue_timeout", "No slot became free within the time that a request may wait.")
    return unavailable("no_healthy_upstream", "No engine for this model is available.")
