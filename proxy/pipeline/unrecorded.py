"""The requests that have reached an engine and have no record yet."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol

from llmflow.core.jobs import Job

# How often progress is noted, and how long a request has to have run for that.
NOTE_SECONDS = 2
# The notes that are written before other work gets a turn.
NOTES_AT_ONCE = 16
# The bounds on the requests that wait for a tokenizer, and on their bodies. Past them, the guess stands.
MAX_RECOUNTS = 256
MAX_RECOUNT_BYTES = 16 * 1024 * 1024


class Running(Protocol):
    def note_progress(self) -> None: ...


class Unrecorded:
    def __init__(self) -> None:
        self.running: set[Running] = set()
        self.job = Job("note-progress", self.note_progress, NOTE_SECONDS)
        # The ended requests whose prompt is being counted, and the size of each one's body.
        self._recounts: dict[asyncio.Future[None], int] = {}

    async def note_progress(self) -> None:
        for number, request in enumerate(list(self.running), start=1):
            # It may have ended during a pause, and a note after its record would stand.
            if request in self.running:
                request.note_progress()
            if number % NOTES_AT_ONCE == 0:
                await asyncio.sleep(0)

    def has_room_to_recount(self, body_bytes: int) -> bool:
        if len(self._recounts) >= MAX_RECOUNTS:
            return False
        return sum(self._recounts.values()) + body_bytes <= MAX_RECOUNT_BYTES

    def recount(self, work: Callable[[], Awaitable[None]], body_bytes: int) -> None:
        task = asyncio.ensure_future(work())
        self._recounts[task] = body_bytes
        task.add_done_callback(self._recounts.pop)

    async def finish_recounts(self) -> None:
        if self._recounts:
            await asyncio.wait(list(self._recounts))
