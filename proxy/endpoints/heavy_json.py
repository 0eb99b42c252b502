"""Keeps the reading of large JSON off the event loop, where it would stop every stream."""

import asyncio
import contextlib
import sys
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

from llmflow.core import allocator
from llmflow.core.threads import wait_for_loop
from proxy.endpoints.json_structure import PIECE, count_of, structure_of
from proxy.errors import ApiError

T = TypeVar("T")

# Up to these, the work takes a few milliseconds at most. It is values, more than text, that take the time.
ALWAYS_LIGHT_BYTES = 8 << 10
MAX_LIGHT_BYTES = 512 << 10
MAX_LIGHT_MARKS = 8000
# Code in a prompt has many. They are not free, since a tool's arguments are JSON in a string.
MAX_LIGHT_MARKS_WITH_TEXT = 32_000
_MARKS = (b",", b"{", b"[")

# The thread rests after working for the first of these, for no longer than the second.
WORK_SECONDS, MAX_REST_SECONDS = 0.003, 0.1

# One thread, since what is parsed takes many times the memory of its text.
_thread = ThreadPoolExecutor(1, thread_name_prefix="json")
_turns: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()


async def work_on(text: bytes, work: Callable[[], T], *, whose: Hashable) -> T:
    """Calls `work`, which reads `text`: at once if that is light, and otherwise on a thread."""
    return await on_thread(work, whose=whose) if is_heavy(text) else work()


async def on_thread(work: Callable[[], T], *, whose: Hashable) -> T:
    """People take turns, so a flood of heavy bodies delays someone else's by one."""
    async with _turns.setdefault(whose, asyncio.Lock()):
        loop = asyncio.get_running_loop()
        outcome = await loop.run_in_executor(_thread, _outcome_of, work, loop)
    if isinstance(outcome[0], ApiError):
        # Out of its list, the error is in no circle with this frame, which would keep the text.
        raise outcome.pop()  # type: ignore[misc]
    return outcome[0]


def is_heavy(text: bytes) -> bool:
    if not ALWAYS_LIGHT_BYTES < len(text) <= MAX_LIGHT_BYTES:
        return len(text) > MAX_LIGHT_BYTES
    if not MAX_LIGHT_MARKS < (marks := _marks_in(text)) <= MAX_LIGHT_MARKS_WITH_TEXT:
        return marks > MAX_LIGHT_MARKS
    # The marks in strings are taken off, until few enough are left.
    with contextlib.suppress(ApiError):
        for start, structure in zip(range(0, len(text), PIECE), structure_of(text), strict=True):
            marks -= _marks_in(text[start : start + PIECE]) - _marks_in(structure)
            if marks <= MAX_LIGHT_MARKS:
                return False
    return True


def _marks_in(text: bytes) -> int:
    return sum(count_of(mark, text, MAX_LIGHT_MARKS_WITH_TEXT + 1) for mark in _MARKS)


def _outcome_of(work: Callable[[], T], loop: asyncio.AbstractEventLoop) -> list[T | ApiError]:
    """A refusal leaves without its traceback, so that what was parsed is freed on this thread."""
    allocator.set_surge("json", True)
    sys.setprofile(_Rests(loop).after_step)
    try:
        return [work()]
    except ApiError as refusal:
        refusal.__context__ = None
        return [refusal.with_traceback(None)]
    finally:
        sys.setprofile(None)
        allocator.set_surge("json", False)


class _Rests:
    """A call into C keeps the interpreter to its end, and the loop lets go of it at every read and write.

    Without rests, the loop would wait for one such call before each of those.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._rested_at = loop, time.monotonic()

    def after_step(self, *event: object) -> None:
        """Rests for a few rounds of the loop, and after a long call for as long as that took."""
        if (worked := time.monotonic() - self._rested_at) > WORK_SECONDS and not self._loop.is_closed():
            time.sleep(min(worked - WORK_SECONDS, MAX_REST_SECONDS))
            wait_for_loop(self._loop, MAX_REST_SECONDS)
            self._rested_at = time.monotonic()
