"""Plays a scenario's clients against the scheduler and the engines, in steps of simulated time."""

import math
import random
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from fairshare.scheduler import Scheduler
from fairshare.servers import ServerState
from fairshare.settings import Settings
from fairshare.simulation.engines import (
    PREFILL_BLOCKS_PER_STEP,
    STEPS_PER_SECOND,
    TOKENS_PER_BLOCK,
    Engine,
    Sequence,
    Vllm,
)
from fairshare.simulation.scenario import Load, Policy, Result, Scenario
from fairshare.tickets import Decision, Dispatch, Reclaim, Ticket, TreePath

UNBOUNDED = 1 << 30

# Called with each simulated second as it begins.
Progress = Callable[[int], None]


@dataclass(slots=True)
class _Request:
    load: Load
    # In blocks. `kept` is the part of the output that earlier attempts wrote.
    prompt: int
    output: int
    kept: int = 0
    dispatch: Dispatch | None = None
    sequences: list[Sequence] = field(default_factory=list)
    unfinished: int = 0
    answering: bool = False


def simulate(
    scenario: Scenario, policy: Policy = Policy.LLMFLOW, progress: Progress = lambda second: None
) -> Result:
    return _Run(scenario, policy).play(progress)


def _engines(scenario: Scenario) -> dict[str, Engine]:
    capacity, servers = scenario.settings.capacity, scenario.settings.servers
    sizes = {name: limit or capacity / len(servers) for name, limit in servers.items()}
    # A KV cache is sized so that exactly its part of `capacity` of the longest sequences fit.
    longest = max(
        _lengths(load.prompt_tokens)[1] + _lengths(load.answer_tokens)[1] for load in scenario.loads
    )
    return {
        name: Engine(math.ceil(size))
        if name in scenario.llamacpp or name in scenario.opaque
        else Vllm(servers[name], math.ceil(max(1, capacity * size / sum(sizes.values())) * longest))
        for name, size in sizes.items()
    }


def _lengths(mean_tokens: int) -> tuple[int, int]:
    """The fewest and the most blocks."""
    half = math.ceil(mean_tokens / TOKENS_PER_BLOCK / 2)
    return half, 3 * half


def _settings(scenario: Scenario, engines: dict[str, Engine], policy: Policy) -> Settings:
    settings = replace(scenario.settings, draining=scenario.drains.keys())
    if policy is Policy.LLMFLOW:
        # The gateway asks llama.cpp how many slots it has.
        learnt = {name: int(engines[name].slots) for name in scenario.llamacpp}
        return replace(settings, servers={**settings.servers, **learnt})
    # Limits that are never reached, but that still spread the load by the servers' sizes.
    servers = {name: UNBOUNDED * (limit or 1) for name, limit in settings.servers.items()}
    return replace(settings, servers=servers, overcommit=UNBOUNDED, headroom=0, reclaimable_slots=0)


class _Run:
    def __init__(self, scenario: Scenario, policy: Policy) -> None:
        self._scenario, self._result = scenario, Result(policy)
        self._random = random.Random(scenario.seed)
        self._engines = _engines(scenario)
        self._now = 0.0
        self._scheduler = Scheduler(_settings(scenario, self._engines, policy), self._now)
        self._requests: dict[Ticket, _Request] = {}
        self._decisions: deque[Decision] = deque()
        self._first_sent: dict[TreePath, float] = {}
        # Clients that send at the next whole second: at their start, and after a refusal.
        self._idle = [load for load in scenario.loads for _ in range(load.clients)]
        self._random.shuffle(self._idle)
        self._kv_used = 0

    def play(self, progress: Progress) -> Result:
        for second in range(self._scenario.seconds):
            progress(second)
            self._now = second
            self._result.running.append(defaultdict(float))
            self._drain_and_kill_servers()
            self._start_and_stop_clients()
            for step in range(1, STEPS_PER_SECOND + 1):
                self._step(second + step / STEPS_PER_SECOND)
        return self._summarise()

    def _drain_and_kill_servers(self) -> None:
        for name, second in [*self._scenario.drains.items(), *self._scenario.dies.items()]:
            if second == self._now:
                states = {name: ServerState.DOWN}
                self._carry_out(self._scheduler.reconfigure(self._scheduler.settings, self._now, states))
        for ticket, request in list(self._requests.items()):
            if request.dispatch and self._scenario.dies.get(request.dispatch.server) == self._now:
                self._interrupt(ticket)
        self._carry_out([])

    def _start_and_stop_clients(self) -> None:
        if any(load.stop == self._now for load in self._scenario.loads):
            for ticket in [ticket for ticket, sent in self._requests.items() if sent.load.stop <= self._now]:
                self._abort(ticket)
                del self._requests[ticket]
                self._carry_out(self._scheduler.finish(ticket, self._now))
        idle, self._idle = self._idle, []
        for load in idle:
            if load.start > self._now:
                self._idle.append(load)
            elif self._now < load.stop:
                self._send(load)
        self._carry_out([])

    def _step(self, end: float) -> None:
        for engine in self._engines.values():
            engine.schedule()
            self._kv_used += engine.kv_used()
            for path, slots in Counter(sequence.ticket.paths[-1] for sequence in engine.running).items():
                self._result.running[-1][path] += slots / STEPS_PER_SECOND
                self._result.first_wait.setdefault(path, self._now - self._first_sent[path])
        self._now = end
        for engine in self._engines.values():
            for sequence in engine.running:
                if sequence.unread <= 0 and not self._requests[sequence.ticket].answering:
                    self._begin_answer(sequence.ticket)
        finished = [sequence.ticket for engine in self._engines.values() for sequence in engine.step()]
        for ticket in finished:
            self._finish_sequence(ticket)
        self._carry_out([])
        due = self._scheduler.next_tick
        self._carry_out(self._scheduler.tick(end) if due is not None and due <= end else [])

    def _begin_answer(self, ticket: Ticket) -> None:
        if (pausable := self._can_pause(ticket)) or ticket.streams:
            self._requests[ticket].answering = True
            self._decisions += self._scheduler.answer_began(ticket, self._now, pausable)

    def _can_pause(self, ticket: Ticket) -> bool:
        if not (ticket.resumable and self._scheduler.settings.pause_streams):
            return False
        # A plain request keeps its progress only if it goes to the engine as a stream.
        dispatch = self._requests[ticket].dispatch
        return ticket.streams or ticket.batch or ticket.paused or bool(dispatch and dispatch.borrowed)

    def _send(self, load: Load) -> None:
        prompt = self._random.randint(*_lengths(load.prompt_tokens))
        ticket = Ticket(
            org=load.org,
            team=load.team,
            person=load.person,
            servers=load.servers or self._engines.keys(),
            slots=load.slots,
            batch=load.batch,
            streams=load.streams,
            resumable=load.resumable and load.slots == 1,
            prompt_tokens=prompt * TOKENS_PER_BLOCK,
        )
        self._requests[ticket] = _Request(load, prompt, self._random.randint(*_lengths(load.answer_tokens)))
        self._first_sent.setdefault(load.path, self._now)
        self._decisions += self._scheduler.submit(ticket, self._now)

    def _finish_sequence(self, ticket: Ticket) -> None:
        request = self._requests[ticket]
        request.unfinished -= 1
        if request.unfinished or request.dispatch is None:
            return
        self._result.answered[request.load.path] += 1
        self._scheduler.charge(ticket.org, request.output * request.dispatch.slots, self._now)
        self._abort(ticket)
        del self._requests[ticket]
        self._decisions += self._scheduler.finish(ticket, self._now)
        self._send(request.load)

    def _carry_out(self, decisions: list[Decision]) -> None:
        self._decisions += decisions
        while self._decisions:
            decision = self._decisions.popleft()
            if decision.ticket not in self._requests:
                continue
            if isinstance(decision, Dispatch):
                self._start(decision)
            elif isinstance(decision, Reclaim):
                self._reclaim(decision)
            else:
                self._fail(decision.ticket)

    def _start(self, dispatch: Dispatch) -> None:
        ticket, request = dispatch.ticket, self._requests[dispatch.ticket]
        priority = 0 if self._result.policy is Policy.NO_PRIORITIES else dispatch.priority
        blocks, left = request.prompt + request.kept, request.output - request.kept
        request.dispatch, request.unfinished = dispatch, dispatch.slots
        request.sequences = [
            Sequence(ticket, priority, dispatch.borrowed, blocks, left, unread=blocks)
            for _ in range(dispatch.slots)
        ]
        for sequence in request.sequences:
            self._engines[dispatch.server].add(sequence)

    def _reclaim(self, reclaim: Reclaim) -> None:
        ticket, request = reclaim.ticket, self._requests[reclaim.ticket]
        # The answer may have begun since this was decided, which called the reclaim off.
        if request.dispatch and (reclaim.cuts_stream or not request.answering or self._can_pause(ticket)):
            self._interrupt(ticket)

    def _interrupt(self, ticket: Ticket) -> None:
        """Pauses the request, or else starts it again, or else ends it in an error."""
        request, result = self._requests[ticket], self._result
        pauses = request.answering and self._can_pause(ticket)
        if pauses:
            blocks = request.sequences[0].blocks
            request.kept, ticket.paused = blocks - request.prompt, True
            result.lost += math.ceil(blocks / PREFILL_BLOCKS_PER_STEP) / STEPS_PER_SECOND
        else:
            result.lost += sum(sequence.steps_run for sequence in request.sequences) / STEPS_PER_SECOND
        self._abort(ticket)
        if request.answering and not pauses:
            self._fail(ticket)
            self._decisions += self._scheduler.finish(ticket, self._now)
        else:
            (result.paused if pauses else result.restarted)[request.load.path] += 1
            self._decisions += self._scheduler.requeue(ticket, self._now)

    def _fail(self, ticket: Ticket) -> None:
        load = self._requests.pop(ticket).load
        self._result.failed[load.path] += 1
        self._idle.append(load)

    def _abort(self, ticket: Ticket) -> None:
        request = self._requests[ticket]
        if request.dispatch and request.unfinished:
            self._engines[request.dispatch.server].abort(ticket)
        request.dispatch = None

    def _summarise(self) -> Result:
        result, engines, seconds = self._result, self._engines.values(), self._scenario.seconds
        if (slots := sum(engine.slots for engine in engines)) < math.inf:
            result.slots_busy = sum(sum(second.values()) for second in result.running) / slots / seconds
        if blocks := sum(engine.kv_blocks for engine in engines):
            result.kv_full = self._kv_used / blocks / seconds / STEPS_PER_SECOND
        result.preemptions = sum((engine.preemptions for engine in engines), Counter())
        return result
