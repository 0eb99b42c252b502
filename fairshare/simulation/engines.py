"""Models of the engines' own schedulers. In one step, each running sequence writes one KV block."""

import heapq
import math
from collections import Counter
from dataclasses import dataclass
from itertools import count

from fairshare.tickets import Ticket

# Lengths in blocks, drawn evenly from these ranges.
PROMPT_BLOCKS = (8, 24)
OUTPUT_BLOCKS = (20, 60)


@dataclass(eq=False, slots=True)
class Sequence:
    ticket: Ticket
    priority: int
    borrowed: bool
    blocks: int
    blocks_left: int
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
        """Generates one block for each running sequence, and returns the sequences that finished."""
        for sequence in self.running:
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

    def __init__(self, slots: int | None, capacity: float) -> None:
        super().__init__(slots)
        # The KV cache is sized so that exactly `capacity` of the longest sequences fit.
        self.kv_blocks = math.ceil(max(1, capacity) * (PROMPT_BLOCKS[1] + OUTPUT_BLOCKS[1]))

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
