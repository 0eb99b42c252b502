"""What is simulated, and what is measured."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from fairshare.settings import Settings


class Policy(StrEnum):
    LLMFLOW = "llmflow"
    # For comparison, these two send every request on at once and leave the waiting to the engine.
    PRIORITIES_ONLY = "priorities, no queue"
    NO_PRIORITIES = "no priorities"


@dataclass(frozen=True)
class Load:
    """Clients that each send a new request as soon as their last is answered."""

    org: str
    clients: int
    start: int = 0
    stop: float = math.inf
    slots: int = 1
    streams: bool = False


@dataclass(frozen=True, kw_only=True)
class Scenario:
    settings: Settings
    loads: Sequence[Load]
    # The servers that are llama.cpp. The others are vLLM.
    llamacpp: Collection[str] = ()
    seconds: int = 600
    seed: int = 1

    @property
    def orgs(self) -> list[str]:
        return list(dict.fromkeys(load.org for load in self.loads))

    @property
    def contested(self) -> range:
        """The seconds in which every load is sending; the whole run, if the loads never all overlap."""
        stop = int(min(self.seconds, *(load.stop for load in self.loads)))
        return range(max(load.start for load in self.loads), stop) or range(self.seconds)


@dataclass
class Result:
    policy: Policy
    # For each second, the slot-seconds that each organisation ran in an engine; waiting there is not counted.
    running: list[defaultdict[str, float]] = field(default_factory=list)
    # Means over the run. None where a server has no limit, or none has a KV cache.
    slots_busy: float | None = None
    kv_full: float | None = None
    # From an organisation's first request until one runs.
    first_wait: dict[str, float] = field(default_factory=dict)
    most_within_share: Counter[str] = field(default_factory=Counter)
    answered: Counter[str] = field(default_factory=Counter)
    reclaimed: Counter[str] = field(default_factory=Counter)
    refused: Counter[str] = field(default_factory=Counter)
    preemptions: Counter[str] = field(default_factory=Counter)

    def mean_running(self, org: str, seconds: range) -> float:
        return sum(self.running[second].get(org, 0) for second in seconds) / len(seconds)

    def fraction_received(self, org: str, seconds: range) -> float:
        """The organisation's fraction of all the slot-seconds that ran in these seconds."""
        total = sum(sum(self.running[second].values()) for second in seconds)
        return self.mean_running(org, seconds) * len(seconds) / total if total else 0.0
