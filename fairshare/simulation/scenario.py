"""What is simulated, and what is measured."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from fairshare.settings import Settings
from fairshare.tickets import TreePath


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
    # Whether a reclaim can pause its requests, streamed or plain.
    resumable: bool = True
    batch: bool = False
    team: str = ""
    person: str = ""
    # Those of its model. With none, it may use every server.
    servers: tuple[str, ...] = ()
    # Means. Each request's lengths are drawn evenly from half of these to one and a half times.
    prompt_tokens: int = 64
    answer_tokens: int = 160

    @property
    def path(self) -> TreePath:
        return self.org, self.team, self.person


@dataclass(frozen=True, kw_only=True)
class Scenario:
    settings: Settings
    loads: Sequence[Load]
    # The servers that are llama.cpp. The others are vLLM.
    llamacpp: Collection[str] = ()
    # Servers with fixed slots and no priorities, like llama.cpp, that do not say how many slots they have.
    opaque: Collection[str] = ()
    # Server -> the second at which it begins to drain, or dies.
    drains: Mapping[str, int] = field(default_factory=dict)
    dies: Mapping[str, int] = field(default_factory=dict)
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
    """Figures are by load's path. The methods take any start of a path: an organisation, team or person."""

    policy: Policy
    # For each second, the slot-seconds that ran in an engine; waiting there is not counted.
    running: list[defaultdict[TreePath, float]] = field(default_factory=list)
    # Means over the run. None where a server has no limit, or none has a KV cache.
    slots_busy: float | None = None
    kv_full: float | None = None
    # The slot-seconds of work that reclaims and the loss of servers made the engines do again, or in vain.
    lost: float = 0.0
    # From the first request until one runs.
    first_wait: dict[TreePath, float] = field(default_factory=dict)
    answered: Counter[TreePath] = field(default_factory=Counter)
    paused: Counter[TreePath] = field(default_factory=Counter)
    restarted: Counter[TreePath] = field(default_factory=Counter)
    # Refused, or cut in mid-answer.
    failed: Counter[TreePath] = field(default_factory=Counter)
    preemptions: Counter[str] = field(default_factory=Counter)

    @property
    def fraction_lost(self) -> float:
        return self.lost / (sum(sum(second.values()) for second in self.running) or 1)

    def mean_running(self, path: TreePath, seconds: range) -> float:
        return sum(total_under(path, self.running[second]) for second in seconds) / len(seconds)

    def fraction_received(self, path: TreePath, seconds: range) -> float:
        """Its fraction of all the slot-seconds that ran in these seconds."""
        total = self.mean_running((), seconds)
        return self.mean_running(path, seconds) / total if total else 0.0


def total_under(path: TreePath, figures: Mapping[TreePath, float]) -> float:
    return sum(figure for other, figure in figures.items() if other[: len(path)] == path)
