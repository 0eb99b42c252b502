"""Tells whoever asks which requests this replica has open, and cancels one. It is idle until asked."""

import asyncio
import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from budgets.money import Tokens
from proxy.errors import request_cancelled
from proxy.limits.estimates import in_its_class
from proxy.pipeline.open_requests import OpenRequest
from proxy.redis.questions import Answerer

# In the order in which requests are listed.
STATES = ("running", "paused", "waiting")
# The requests or groups that are read before other work gets a turn. A bill counts as several.
READ_AT_ONCE = 256
READS_PER_BILL = 16
# One census is followed by a rest, which grows with its size. All who ask meanwhile share the next.
REST_SECONDS_EACH = 50e-6
MAX_REST_SECONDS = 0.25
# The most requests, and the most senders, in one replica's answer.
MAX_ROWS = 200


class Sender(NamedTuple):
    org: str
    team: str
    key: str
    # 0 for a key without an owner.
    user_id: int


@dataclass(frozen=True, slots=True, kw_only=True)
class SeenRequest:
    """An open request at one moment. It holds nothing of the prompt or the answer."""

    id: str
    state: str
    org: str
    team: str
    key: str
    user_id: int
    model: str
    endpoint: str
    batch: bool
    slots: int
    borrowed: bool
    age_ms: int
    prompt_tokens: int
    completion_tokens: int
    cost: int

    @property
    def place(self) -> tuple[int, int]:
        return STATES.index(self.state), -self.age_ms


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which requests are asked about. What is None does not narrow it."""

    # The names of the organisations and teams that the reader may read, and who they are.
    readable_orgs: Collection[str] | None = None
    readable_teams: Collection[str] = ()
    reader_id: int | None = None
    # These three are in lower case, since people type them.
    orgs: Collection[str] | None = None
    teams: Collection[str] | None = None
    models: Collection[str] | None = None
    key: str | None = None
    user_id: int | None = None

    def has(self, sender: Sender, model: str) -> bool:
        is_readable = (
            self.readable_orgs is None
            or sender.org in self.readable_orgs
            or sender.team in self.readable_teams
            or sender.user_id == self.reader_id
        )
        return (
            is_readable
            and (self.orgs is None or sender.org.lower() in self.orgs)
            and (self.teams is None or sender.team.lower() in self.teams)
            and (self.models is None or model.lower() in self.models)
            and self.key in (None, sender.key)
            and self.user_id in (None, sender.user_id)
        )


@dataclass(slots=True)
class _Group:
    """The requests of one sender and model that are in one state, oldest first, and their sums."""

    requests: list[SeenRequest] = field(default_factory=list)
    slots: int = 0
    tokens: int = 0
    cost: int = 0

    def add(self, request: SeenRequest) -> None:
        self.requests.append(request)
        self.slots += request.slots if request.state == "running" else 0
        self.tokens += request.prompt_tokens + request.completion_tokens
        self.cost += request.cost


_Groups = dict[tuple[Sender, str, str], _Group]


def weight(sums: Counter[str]) -> tuple[int, ...]:
    """What ranks senders. A model may have no price, and a sweep that still waits has used nothing."""
    return sums["cost"], sums["tokens"], sums["slots"], sums["waiting"]


class Census:
    def __init__(self, open_requests: Mapping[str, OpenRequest], clock: Callable[[], float]) -> None:
        self._open, self._clock = open_requests, clock
        self._next: asyncio.Task[_Groups] | None = None
        self._rested_at = 0.0
        self.answerers: dict[str, Answerer] = {"list": self._list, "find": self._find, "cancel": self._cancel}

    async def _list(self, selected: dict[str, Any], only_state: str | None, limit: int) -> dict[str, Any]:
        """The state and the limit apply to the requests that are listed, and not to the sums."""
        self._next = self._next or asyncio.create_task(self._take())
        groups, selection = await asyncio.shield(self._next), Selection(**selected)
        counts, senders, listed = Counter[str](), defaultdict[Sender, Counter[str]](Counter), []
        for number, ((sender, model, state), group) in enumerate(groups.items(), start=1):
            if selection.has(sender, model):
                counts[state] += len(group.requests)
                senders[sender].update(
                    {state: len(group.requests)}, slots=group.slots, tokens=group.tokens, cost=group.cost
                )
                if only_state in (None, state):
                    listed.append(group.requests)
            if number % READ_AT_ONCE == 0:
                await asyncio.sleep(0)
        heaviest = heapq.nlargest(MAX_ROWS, senders.items(), key=lambda item: weight(item[1]))
        return {
            "counts": counts,
            "senders": [[*sender, sums] for sender, sums in heaviest],
            "requests": list(islice(heapq.merge(*listed, key=lambda request: request.place), limit)),
        }

    async def _find(self, request_id: str) -> SeenRequest | None:
        request = self._open.get(request_id)
        return self._see(request) if request else None

    async def _cancel(self, request_id: str) -> bool | None:
        if request := self._open.get(request_id):
            request.stop(request_cancelled())
            return True
        return None

    async def _take(self) -> _Groups:
        loop = asyncio.get_running_loop()
        try:
            await asyncio.sleep(self._rested_at - loop.time())
        finally:
            # Whoever asks from now on gets a later census, which misses nothing that they know of.
            self._next = None
        self._rested_at = loop.time() + min(MAX_REST_SECONDS, len(self._open) * REST_SECONDS_EACH)
        groups: _Groups = defaultdict(_Group)
        reads = 0
        # By ID, since a list of the requests would keep the bodies of those that end meanwhile.
        for request_id in list(self._open):
            if seen := await self._find(request_id):
                groups[Sender(seen.org, seen.team, seen.key, seen.user_id), seen.model, seen.state].add(seen)
                reads += 1 if seen.state == "waiting" else READS_PER_BILL
            if reads >= READ_AT_ONCE:
                reads = 0
                await asyncio.sleep(0)
        return groups

    def _see(self, request: OpenRequest) -> SeenRequest:
        progress = request.progress
        record, prepared, bill = progress.record, progress.prepared, progress.bill_so_far()
        state = "waiting" if bill is None else "paused" if progress.is_paused else "running"
        tokens = bill.tokens if bill else Tokens()
        return SeenRequest(
            id=record.id,
            state=state,
            org=record.org,
            team=record.team,
            key=record.key,
            user_id=record.user_id,
            model=record.model,
            endpoint=record.endpoint,
            batch=prepared.batch,
            slots=record.sequences,
            borrowed=state == "running" and record.borrowed,
            age_ms=round((self._clock() - request.request.arrived_at) * 1000),
            prompt_tokens=tokens.prompt,
            completion_tokens=tokens.completion,
            cost=in_its_class(prepared, bill.cost(prepared.model.cost)) if bill else 0,
        )
