"""Models of the engines' own schedulers. In one step, a running sequence reads blocks or writes one."""

import heapq
import math
from collections import Counter
from dataclasses import dataclass
from itertools import count

from fairshare.tickets import Ticket

# A step is a tenth of a second, so a sequence writes 40 tokens a second and reads 2,000.
STEPS_PER_SECOND = 10
TOKENS_PER_BLOCK = 4
PREFILL_BLOCKS_PER_STEP = 50


@dataclass(eq=False, slots=True)
class Sequence:
    ticket: Ticket
    priority: int
    borrowed: bool
    blocks: int
    blocks_left: int
    # The blocks that the engine has to read before it can write the next.
    unread: int
    steps_run: int = 0
    arrival: int = 0


class Engine:
    """Fixed slots, filled in order of arrival, as in llama.cpp."""

    def __init__(self, slots: int | None) -> None:
        self.slots = slots or math.inf
        self.kv_blocks = 0
        self.running: list[Sequence] = []
        # By who was preempted: "borrower", "owner", or "owner before a borrower". Priorities should
        # rule out the last.
        self.preemptions: Counter[str] = Counter()
        self._waiting: list[tuple[tuple[int, int], Sequence]] = []
        self._arrivals = count()

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self._wait(sequence)

    def abort(self, ticket: Ticket) -> None:
        self.running = [sequence for sequence in self.running if sequence.ticket is not ticket]
        self._waiting = sorted(entry for entry in self._waiting if entry[1].ticket is not ticket)

    def schedule(self) -> None:
        while self._waiting and len(self.running) < self.slots:
            self.running.append(heapq.heappop(self._waiting)[1])

    def step(self) -> list[Sequence]:
        """Returns the sequences that finished."""
        for sequence in self.running:
            sequence.steps_run += 1
            if sequence.unread > 0:
                sequence.unread -= PREFILL_BLOCKS_PER_STEP
            else:
                sequence.blocks += 1
                sequence.blocks_left -= 1
        finished = [sequence for sequence in self.running if not sequence.blocks_left]
        if finished:
            self.running = [sequence for sequence in self.running if sequence.blocks_left]
        return finished

    def kv_used(self) -> int:
        """The KV blocks of the running sequences, counting the one that each is about to write."""
        return sum(sequence.blocks + 1 for sequence in self.running) if self.kv_blocks else 0

    def _order(self, sequence: Sequence) -> tuple[int, int]:
        return 0, sequence.arrival

    def _wait(self, sequence: Sequence) -> None:
        heapq.heappush(self._waiting, (self._order(sequence), sequence))


class Vllm(Engine):
    """vLLM's priority policy, which preempts only when a running sequence finds no free KV block."""

    def __init__(self, slots: int | None, kv_blocks: int) -> None:
        super().__init__(slots)
        self.kv_blocks = kv_blocks

    def schedule(self) -> None:
        free = self.kv_blocks - self.kv_used()
        if free < 0:
            # A step that preempts admits nobody.
            while free < 0:
                free += self._preempt().blocks + 1
            return
        while self._waiting and len(self.running) < self.slots and self._waiting[0][1].blocks < free:
            self.running.append(heapq.heappop(self._waiting)[1])
            free -= self.running[-1].blocks + 1

    def _preempt(self) -> Sequence:
        victim = max(self.running, key=self._order)
        self.running.remove(victim)
        victim.unread = victim.blocks
        if victim.borrowed:
            self.preemptions["borrower"] += 1
        elif any(sequence.borrowed for sequence in self.running):
            self.preemptions["owner before a borrower"] += 1
        else:
            self.preemptions["owner"] += 1
        self._wait(victim)
        return victim

    def _order(self, sequence: Sequence) -> tuple[int, int]:
        return sequence.priority, sequence.arrival
