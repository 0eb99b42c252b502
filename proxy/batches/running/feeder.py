"""Gives a batch's lines to the pipeline as fast as slots come free, and no faster."""

import asyncio
import contextlib
import math
import random
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable

from accounts.callers import Caller
from llmflow.core.db.queries import DatabaseUnavailable
from proxy.batches.input_lines import read_lines, request_of
from proxy.batches.models import Batch, File
from proxy.batches.running.line import Line
from proxy.batches.running.output_lines import Ending
from proxy.batches.running.results import Results
from proxy.batches.running.shared import Shared
from proxy.batches.running.standing import Standing, Wait
from proxy.errors import ApiError, unavailable
from proxy.limits import rate_status
from proxy.pipeline.batch_line import LineState

# The lines that wait in the queue: so many, and one more for every few that run, since those end together.
LEAST_AHEAD, RUNNING_FOR_ONE_AHEAD = 2, 4
MAX_BYTES_AHEAD = 4 << 20
STARTS_AT_ONCE = 16
# A refusal may name a time that is weeks away, but an admin can lift its cause at any moment.
MAX_RETRY_SECONDS = 2.0
# How long the lines that are under way get to finish, once their batch is cancelled or has expired.
ENDING_SECONDS = 600
# After so long with lines in the queue and none running, a batch says that it waits for a slot.
SLOT_WAIT_SECONDS = 2

NO_SLOT = Wait("no_free_slot", "Other requests are using the model's slots, and go first.")
CALLS_FIRST = Wait(
    rate_status.CODE, "A rate limit has refused one of the sender's other calls, which go first."
)
NO_STORAGE = Wait("database_unavailable", "The gateway cannot store results at the moment.")


class Feeder:
    def __init__(
        self,
        batch: Batch,
        done: set[int],
        results: Results,
        shared: Shared,
        caller: Callable[[], Caller | None],
    ) -> None:
        """`caller` gives None while it is not known to be up to date."""
        self._batch, self._done, self._results, self._shared = batch, done, results, shared
        self._caller, self._clock = caller, shared.clock
        # Lines that have been read or put off, those that the pipeline has, and those of them with no slot.
        self._due: deque[Line] = deque()
        self._open: dict[Line, asyncio.Task[None]] = {}
        self._waiting: set[Line] = set()
        self._last_read, self._has_more = 0, True
        self._changed = asyncio.Event()
        # After a refusal, one line at a time tries again, until one runs.
        self._refusal: Wait | None = None
        self._retry_at = 0.0
        self._barrier: Wait | None = None
        self._is_closed, self._cut_at = False, math.inf
        self.started_at = self._moved_at = self._clock()
        # Set if the rest of the file cannot be read, now or later.
        self.damage: ApiError | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._open)

    @property
    def wait(self) -> Wait | None:
        if self._is_closed:
            return None
        is_stuck = self._waiting and len(self._waiting) == len(self._open)
        no_slot = NO_SLOT if is_stuck and self._clock() - self._moved_at >= SLOT_WAIT_SECONDS else None
        return self._barrier or (NO_STORAGE if self._results.cannot_store else no_slot or self._refusal)

    async def run(self, file: File) -> None:
        """Returns once every line has its result, or the feeder is closed and no line is left open."""
        lines, starts = self._read(file), 0
        try:
            while self._open or (not self._is_closed and (self._due or self._has_more)):
                self._changed.clear()
                if self._has_more and not (self._due or self._is_closed) and self._seconds_to_retry <= 0:
                    if not await self._read_next(lines):
                        lines = self._read(file)
                elif self._due and self._has_room() and (caller := self._caller()):
                    self._start(self._due.popleft(), caller)
                    if (starts := starts + 1) % STARTS_AT_ONCE == 0:
                        await asyncio.sleep(0)
                else:
                    await self._wait_for_change()
        finally:
            self.withdraw()
            await asyncio.gather(*self._open.values(), return_exceptions=True)
            await lines.aclose()

    def follow(self, standing: Standing) -> None:
        buckets = standing.caller.buckets if standing.caller else ()
        wanted = self._shared.pipeline().parts.refused_calls.limits_among(buckets)
        self._barrier = standing.barrier or (CALLS_FIRST if wanted else None)
        if standing.ending:
            self._is_closed, self._cut_at = True, min(self._cut_at, self._clock() + ENDING_SECONDS)
        for line in self._open:
            # With `max_inflight` 1, a line would keep its sender out for as long as it ran or was paused.
            if self._clock() >= self._cut_at or "max_inflight" in wanted:
                line.withdraw(standing.ending)
            elif (standing.ending or self._barrier) and line.state is LineState.WAITING:
                line.withdraw()
        self.wake()

    def close(self) -> None:
        """It starts no more lines."""
        self._is_closed = True
        self.wake()

    def withdraw(self, ending: Ending | None = None) -> None:
        self.close()
        for line in self._open:
            line.withdraw(ending)

    def wake(self) -> None:
        self._changed.set()

    def try_again(self) -> None:
        """For when a line of the same sender has given back what it held."""
        self._retry_at = 0
        self.wake()

    async def _read(self, file: File) -> AsyncGenerator[Line]:
        whose = self._batch.user_id or self._batch.key_id
        async with contextlib.aclosing(read_lines(file)) as lines:
            async for line in lines:
                if line.number > self._last_read and line.number not in self._done:
                    request, self._last_read = await request_of(line, whose), line.number
                    yield Line(line.number, request, self._on_state, self._results.costs.count)

    async def _read_next(self, lines: AsyncGenerator[Line]) -> bool:
        """False if the file has to be opened again."""
        try:
            self._due.append(await anext(lines))
        except StopAsyncIteration:
            self._has_more = False
        except DatabaseUnavailable:
            self._note_refusal(unavailable("database_unavailable", "The gateway cannot check its storage."))
            return False
        except ApiError as error:
            if error.code != "file_damaged":
                self._note_refusal(error)
                return False
            self._has_more, self.damage = False, error
        return True

    @property
    def _seconds_to_retry(self) -> float:
        return self._retry_at - time.monotonic()

    def _has_room(self) -> bool:
        if self._is_closed or self._barrier or self._results.are_backed_up:
            return False
        if self._refusal:
            return not self._waiting and self._seconds_to_retry <= 0
        running = len(self._open) - len(self._waiting)
        if len(self._waiting) >= LEAST_AHEAD + running // RUNNING_FOR_ONE_AHEAD:
            return False
        return sum(line.size for line in self._waiting) < MAX_BYTES_AHEAD

    async def _wait_for_change(self) -> None:
        seconds = self._seconds_to_retry
        with contextlib.suppress(TimeoutError):
            # A little longer, so that a timer which is early by rounding leaves nothing to wait for.
            async with asyncio.timeout(seconds + 0.002 if seconds > 0 else None):
                await self._changed.wait()

    def _start(self, line: Line, caller: Caller) -> None:
        line.reset()
        self._waiting.add(line)
        self._open[line] = asyncio.create_task(self._run_line(line, caller))

    async def _run_line(self, line: Line, caller: Caller) -> None:
        try:
            # The caller may have changed since this task was made.
            is_current = self._caller() is not None
            if result := is_current and await line.run(self._shared.pipeline(), caller, self._batch):
                self._results.add(result)
                self._refusal, self._moved_at = None, self._clock()
                self._shared.on_result(self._batch, self._results)
            else:
                self._due.append(line)
                if line.error:
                    self._note_refusal(line.error)
        finally:
            del self._open[line]
            self._waiting.discard(line)
            self.wake()

    def _on_state(self, line: Line) -> None:
        if line.state is LineState.RUNNING:
            self._waiting.discard(line)
            self.started_at = self._moved_at = self._clock()
            self._refusal, self._retry_at = None, 0
            self.wake()
        else:
            self._waiting.add(line)

    def _note_refusal(self, error: ApiError) -> None:
        # Spread, so that of several batches under one limit no single one always comes first.
        seconds = min(error.retry_after or MAX_RETRY_SECONDS, MAX_RETRY_SECONDS) * random.uniform(0.5, 1)
        self._refusal, self._retry_at = Wait.because_of(error), time.monotonic() + seconds
        self._moved_at = self._clock()
