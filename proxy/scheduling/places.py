"""One request's place in its pool, from its first wait to the end of its last attempt."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from accounts.callers import Caller
from fairshare.scheduler import Decision, Dispatch, Reason, Reclaim, Refusal, ServerState, Ticket
from proxy.errors import ApiError, cut_off, unavailable
from proxy.interrupts import Interruptible
from proxy.request import Request
from proxy.scheduling.metrics import QueueMetrics
from proxy.scheduling.pools import PoolQueue, WantedHold
from proxy.scheduling.servers import Server
from proxy.upstream.client import Target

# A client may ask for any number, and the other replicas must be able to read it.
MAX_TOKENS = 10**12


@dataclass(slots=True)
class Grant:
    """Leave to run one attempt."""

    target: Target
    priority: int
    borrowed: bool
    server: Server
    slots: int
    trial: bool


class Reclaimed(ApiError):
    """An owner needs the slots. A client hears of it only if its answer had begun."""

    def __init__(self) -> None:
        message = (
            "This stream ran on borrowed capacity, and its owner needed it back. Send the request again."
        )
        super().__init__(503, "reclaimed", message, retry_after=1)


class Place:
    """Leaving the block gives up whatever the request holds or waits for."""

    def __init__(
        self,
        queue: PoolQueue,
        targets: Mapping[str, Target],
        caller: Caller,
        request: Request,
        metrics: QueueMetrics,
    ) -> None:
        self._queue, self._targets, self._metrics = queue, targets, metrics
        self._ticket = Ticket(
            org=caller.org,
            team=caller.team,
            person=caller.person,
            servers=targets,
            slots=request.work.sequences,
            batch=request.batch,
            size=len(request.body),
            streams=request.work.stream,
            tokens=min(request.expected_tokens, MAX_TOKENS),
        )
        self._tokens_in_flight = 0
        self._decision: Dispatch | Refusal | None = None
        self._decided: asyncio.Future[None] | None = None
        self._attempt: Interruptible | None = None
        self._must_yield = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._count_tokens(0)
        self._queue.finish(self._ticket)

    def ask(self, wanted_hold: WantedHold) -> bool:
        """Asks for slots, giving up any that it holds. Says whether it has to `wait`."""
        self._count_tokens(0)
        self._decision, self._must_yield = None, False
        self._queue.submit(self._ticket, self._hear, wanted_hold)
        return self._decision is None

    async def wait(self) -> None:
        self._decided = asyncio.get_running_loop().create_future()
        await self._decided

    def grant(self) -> Grant:
        """What was decided. A refusal is raised."""
        decision = self._decision
        assert decision is not None
        if isinstance(decision, Refusal):
            self._metrics.count_refusal(self._queue.name, self._ticket.org, decision.reason)
            raise _refusal(decision.reason)
        if decision.server not in self._targets:  # A reload took it away while this task was waking.
            raise _refusal(Reason.NO_SERVER)
        self._count_tokens(self._ticket.tokens)
        target, server = self._targets[decision.server], self._queue.servers[decision.server]
        return Grant(target, decision.priority, decision.borrowed, server, decision.slots, decision.trial)

    def attempt(self) -> Interruptible:
        """The block in which to use the grant. A reclaim ends it with `Reclaimed`."""
        if self._must_yield:
            raise Reclaimed
        self._attempt = Interruptible()
        return self._attempt

    def answer_began(self) -> None:
        # A reclaim that has not yet been carried out is called off: the scheduler seeks another victim.
        self._must_yield = False
        self._queue.answer_began(self._ticket)

    def avoid(self, server: Server) -> None:
        self._ticket.avoid = {*self._ticket.avoid, server.base_url}

    def has_other_server(self) -> bool:
        untried = self._targets.keys() - self._ticket.avoid
        return any(self._queue.servers[url].state is not ServerState.DOWN for url in untried)

    def _hear(self, decision: Decision) -> None:
        if isinstance(decision, Reclaim):
            self._must_yield = True
            # Not at once: this may be the victim's own task, which cannot be interrupted while it runs.
            asyncio.get_running_loop().call_soon(self._yield)
        else:
            self._decision = decision
            if self._decided and not self._decided.done():
                self._decided.set_result(None)

    def _yield(self) -> None:
        if self._must_yield and self._attempt:
            self._attempt.interrupt(Reclaimed())

    def _count_tokens(self, tokens: int) -> None:
        self._queue.tokens_in_flight[self._ticket.org] += tokens - self._tokens_in_flight
        self._tokens_in_flight = tokens


def _refusal(reason: Reason) -> ApiError:
    if reason is Reason.SHED:
        message = (
            "The queue is full, and you have the most in it for your share. Send fewer requests at once."
        )
        return ApiError(429, "queue_full", message, retry_after=5)
    if reason is Reason.CUT_OFF:
        return cut_off()
    if reason is Reason.TIMEOUT:
        return unavailable("queue_timeout", "No slot became free within the time that a request may wait.")
    return unavailable("no_healthy_upstream", "No engine for this model is available.")
