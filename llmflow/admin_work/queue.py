"""Decides whose admin work runs next. It belongs to the event loop, so it needs no locks."""

import asyncio
import contextlib
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

# Each running request has a thread and a database connection. PostgreSQL's pool must have more than this.
MAX_RUNNING = 6
MAX_RUNNING_EACH = 2
MAX_RUNNING_STRANGERS = 2
# A request that has begun keeps its thread and its answer until that has been read.
MAX_BEGUN_EACH = 8
# Open requests are those that are waiting, running or being read.
MAX_OPEN = 512
MAX_OPEN_EACH = 64
MAX_OPEN_STRANGERS = 256
WAIT_SECONDS = 10.0


class Busy(Exception):
    """The message is for the client."""


class Party(NamedTuple):
    """Whose work a request is: a person, the operator, a SCIM provider, or the strangers of one network."""

    name: str
    is_stranger: bool = False


@dataclass
class _Load:
    open: int = 0
    begun: int = 0
    running: int = 0
    waiting: deque["Work"] = field(default_factory=deque)


class WorkQueue:
    def __init__(self) -> None:
        self.total, self._strangers = _Load(), _Load()
        # Whoever was served longest ago comes first.
        self._parties: OrderedDict[Party, _Load] = OrderedDict()

    @contextlib.contextmanager
    def open(self, party: Party) -> Iterator["Work"]:
        own = self._parties.get(party) or _Load()
        if own.open >= MAX_OPEN_EACH:
            whose = "Your network has" if party.is_stranger else "You have"
            raise Busy(f"{whose} {MAX_OPEN_EACH} requests under way. Wait for their answers.")
        # A party's first request is always let in, or a few others could keep everyone out.
        too_many_strangers = party.is_stranger and self._strangers.open >= MAX_OPEN_STRANGERS
        if own.open and (too_many_strangers or self.total.open >= MAX_OPEN):
            raise Busy("The gateway has too many admin requests under way. Try again shortly.")
        if not own.open:
            self._parties[party] = own
            self._parties.move_to_end(party, last=False)
        work = Work(self, own, [self.total, self._strangers] if party.is_stranger else [self.total])
        work.count("open", 1)
        try:
            yield work
        finally:
            work.close()
            if not own.open:
                del self._parties[party]
            self.start_next()

    def start_next(self) -> None:
        while self.total.running < MAX_RUNNING:
            party = next((party for party, own in self._parties.items() if self._may_run(party, own)), None)
            if party is None:
                return
            self._parties.move_to_end(party)
            self._parties[party].waiting.popleft().start()

    def _may_run(self, party: Party, own: _Load) -> bool:
        if not own.waiting or (own.begun >= MAX_BEGUN_EACH and not own.waiting[0].has_begun):
            return False
        if party.is_stranger and self._strangers.running >= MAX_RUNNING_STRANGERS:
            return False
        # Half of the room is kept for those who have nothing running.
        return not own.running or (own.running < MAX_RUNNING_EACH and self.total.running < MAX_RUNNING // 2)


class Work:
    """One request's place in the queue."""

    def __init__(self, queue: WorkQueue, own: _Load, shared: list[_Load]) -> None:
        self._queue, self._own, self._loads = queue, own, [own, *shared]
        self._running = asyncio.Event()
        self.has_begun = False

    def count(self, what: str, change: int) -> None:
        for load in self._loads:
            setattr(load, what, getattr(load, what) + change)

    async def wait_to_run(self) -> None:
        """A request that has begun is never refused, since part of its answer has been sent."""
        (self._own.waiting.appendleft if self.has_begun else self._own.waiting.append)(self)
        self._queue.start_next()
        try:
            async with asyncio.timeout(None if self.has_begun else WAIT_SECONDS):
                await self._running.wait()
        except TimeoutError:
            raise Busy(f"The request waited {WAIT_SECONDS:g} s behind others. Try again shortly.") from None

    def start(self) -> None:
        self.count("running", 1)
        self.count("begun", not self.has_begun)
        self.has_begun = True
        self._running.set()

    def pause(self) -> None:
        """Lets others run while this request waits for its reader."""
        if self._running.is_set():
            self._running.clear()
            self.count("running", -1)
            self._queue.start_next()

    def step_aside(self) -> None:
        """While it waits for another server, which bounds such waits itself. Call `come_back` afterwards."""
        self.count("begun", -1)
        self.has_begun = False
        self.pause()

    async def come_back(self) -> None:
        self.count("begun", 1)
        self.has_begun = True
        await self.wait_to_run()

    def close(self) -> None:
        with contextlib.suppress(ValueError):
            self._own.waiting.remove(self)
        self.count("running", -self._running.is_set())
        self.count("begun", -self.has_begun)
        self.count("open", -1)
        self._running.clear()
