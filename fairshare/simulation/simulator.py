"""Plays a scenario's clients against the scheduler and the engines, in steps of simulated time."""

import math
import random
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from fairshare.scheduler import Scheduler
from fairshare.settings import Settings
from fairshare.simulation.engines import OUTPUT_BLOCKS, PROMPT_BLOCKS, Engine, Sequence, Vllm
from fairshare.simulation.scenario import Load, Policy, Result, Scenario
from fairshare.tickets import Decision, Dispatch, Reclaim, Ticket

STEPS_PER_SECOND = 10
UNBOUNDED = 1 << 30

# Called with each simulated second as it begins.
Progress = Callable[[int], None]


@dataclass(slots=True)
class _Request:
    load: Load
    prompt: int
    output: int
    dispatch: Dispatch | None = None
    unfinished: int = 0
    answering: bool = False


def simulate(
    scenario: Scenario, policy: Policy = Policy.LLMFLOW, progress: Progress = lambda second: None
) -> Result:
    return _Run(scenario, policy).play(progress)


def _engines(scenario: Scenario) -> dict[str, Engine]:
    capacity, servers = scenario.settings.capacity, scenario.settings.servers
    sizes = {name: limit or capacity / len(servers) for name, limit in servers.items()}
    return {
        name: Engine(math.ceil(size))
        if name in scenario.llamacpp
        else Vllm(servers[name], capacity * size / sum(sizes.values()))
        for name, size in sizes.items()
    }


def _settings(scenario: Scenario, engines: dict[str, Engine], policy: Policy) -> Settings:
    if policy is Policy.LLMFLOW:
        # The gateway asks llama.cpp how many slots it has.
        learnt = {name: int(engines[name].slots) for name in scenario.llamacpp}
        return replace(scenario.settings, servers={**scenario.settings.servers, **learnt})
    # Limits that are never reached, but that still spread the load by the servers' sizes.
    servers = {name: UNBOUNDED * (limit or 1) for name, limit in scenario.settings.servers.items()}
    return replace(scenario.settings, servers=servers, overcommit=UNBOUNDED, headroom=0)


class _Run:
    def __init__(self, scenario: Scenario, policy: Policy) -> None:
        self._scenario, self._result = scenario, Result(policy)
        self._random = random.Random(scenario.seed)
        self._engines = _engines(scenario)
        self._now = 0.0
        self._scheduler = Scheduler(_settings(scenario, self._engines, policy), self._now)
        self._requests: dict[Ticket, _Request] = {}
        self._decisions: deque[Decision] = deque()
        self._within_share: Counter[str] = Counter()
        self._first_sent: dict[str, float] = {}
        # Clients that send at the next whole second: at their start, and after a refusal.
        self._idle = [load for load in scenario.loads for _ in range(load.clients)]
        self._random.shuffle(self._idle)
        self._kv_used = 0

    def play(self, progress: Progress) -> Result:
        for second in range(self._scenario.seconds):
            progress(second)
            self._now = second
            self._result.running.append(defaultdict(float))
            self._start_and_stop_clients()
            for step in range(1, STEPS_PER_SECOND + 1):
                self._step(second + step / STEPS_PER_SECOND)
        return self._summarise()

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

    def _step(self, end: float) -> None:
        for engine in self._engines.values():
            engine.schedule()
            self._kv_used += engine.kv_used()
            for org, slots in Counter(sequence.ticket.org for sequence in engine.running).items():
                self._result.running[-1][org] += slots / STEPS_PER_SECOND
                self._result.first_wait.setdefault(org, self._now - self._first_sent[org])
        self._now = end
        writers = [sequence.ticket for engine in self._engines.values() for sequence in engine.running]
        for ticket in writers:
            if ticket.streams and not (request := self._requests[ticket]).answering:
                request.answering = True
                self._decisions += self._scheduler.answer_began(ticket, end)
        finished = [sequence.ticket for engine in self._engines.values() for sequence in engine.step()]
        for ticket in finished:
            self._finish_sequence(ticket)
        due = self._scheduler.next_tick
        self._carry_out(self._scheduler.tick(end) if due is not None and due <= end else [])

    def _send(self, load: Load) -> None:
        servers = self._engines.keys()
        ticket = Ticket(
            org=load.org, team="", person="", servers=servers, slots=load.slots, streams=load.streams
        )
        lengths = self._random.randint(*PROMPT_BLOCKS), self._random.randint(*OUTPUT_BLOCKS)
        self._requests[ticket] = _Request(load, *lengths)
        self._first_sent.setdefault(load.org, self._now)
        self._carry_out(self._scheduler.submit(ticket, self._now))

    def _finish_sequence(self, ticket: Ticket) -> None:
        # Another request that finished in this step may have caused this one to be reclaimed.
        request = self._requests.get(ticket)
        if request is None or request.dispatch is None:
            return
        request.unfinished -= 1
        if request.unfinished:
            return
        self._result.answered[ticket.org] += 1
        self._scheduler.charge(ticket.org, request.output * request.dispatch.slots, self._now)
        self._abort(ticket)
        del self._requests[ticket]
        self._carry_out(self._scheduler.finish(ticket, self._now))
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
                self._result.refused[decision.ticket.org] += 1
                self._idle.append(self._requests.pop(decision.ticket).load)

    def _start(self, dispatch: Dispatch) -> None:
        ticket, request = dispatch.ticket, self._requests[dispatch.ticket]
        request.dispatch, request.unfinished = dispatch, dispatch.slots
        priority = 0 if self._result.policy is Policy.NO_PRIORITIES else dispatch.priority
        for _ in range(dispatch.slots):
            sequence = Sequence(ticket, priority, dispatch.borrowed, request.prompt, request.output)
            self._engines[dispatch.server].add(sequence)
        if not dispatch.borrowed:
            self._within_share[ticket.org] += dispatch.slots
            self._result.most_within_share |= self._within_share

    def _reclaim(self, reclaim: Reclaim) -> None:
        ticket = reclaim.ticket
        if self._requests[ticket].answering and not reclaim.cuts_stream:
            return
        self._result.reclaimed[ticket.org] += 1
        self._abort(ticket)
        if reclaim.cuts_stream:
            self._idle.append(self._requests.pop(ticket).load)
            self._decisions += self._scheduler.finish(ticket, self._now)
        else:
            self._decisions += self._scheduler.requeue(ticket, self._now)

    def _abort(self, ticket: Ticket) -> None:
        request = self._requests[ticket]
        if dispatch := request.dispatch:
            if request.unfinished:
                self._engines[dispatch.server].abort(ticket)
            self._within_share[ticket.org] -= 0 if dispatch.borrowed else dispatch.slots
            request.dispatch = None

    def _summarise(self) -> Result:
        result, engines, seconds = self._result, self._engines.values(), self._scenario.seconds
        if (slots := sum(engine.slots for engine in engines)) < math.inf:
            result.slots_busy = sum(sum(second.values()) for second in result.running) / slots / seconds
        if blocks := sum(engine.kv_blocks for engine in engines):
            result.kv_full = self._kv_used / blocks / seconds / STEPS_PER_SECOND
        result.preemptions = sum((engine.preemptions for engine in engines), Counter())
        return result
