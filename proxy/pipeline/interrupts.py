"""Ways to stop a request from outside. Neither costs a timer or a task for each token."""

import asyncio
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self, TypeVar

Error = TypeVar("Error", bound=BaseException)


class Interruptible:
    """A block that another task or a timer can end, with an exception of its choosing."""

    def __init__(self) -> None:
        self._task: asyncio.Task[Any] | None = None
        self._reason: Exception | None = None

    def __enter__(self) -> Self:
        self._task = asyncio.current_task()
        return self

    def interrupt(self, reason: Exception) -> None:
        """The block runs no further line. Only the first reason counts, and none once it has ended."""
        if self._task and self._reason is None:
            self._reason = reason
            self._task.cancel()

    def interrupt_soon(self, reason: Exception) -> None:
        """For a caller that may be the block's own task, which cannot be interrupted while it runs."""
        asyncio.get_running_loop().call_soon(self.interrupt, reason)

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        task, self._task = self._task, None
        try:
            # If the task was also cancelled from further out, that cancellation goes on.
            if task and self._reason and task.uncancel() == 0 and kind is asyncio.CancelledError:
                raise self._reason from None
        finally:
            # Its traceback leads back here, and the cycle would keep a request's body.
            self._reason = None


def without_frames(error: Error) -> Error:
    """Lets go of the calls that this error ended, and so of what they were holding, such as a body.

    A call that names the error is in a cycle with it, and would last until the garbage collector ran.
    """
    each: BaseException | None = error
    while each:
        each.__traceback__, each = None, each.__context__
    return error


class IdleTimer:
    """Calls back each time that `touch` has not been called for so many seconds."""

    def __init__(self, seconds: float, callback: Callable[[], object]) -> None:
        self._loop = asyncio.get_running_loop()
        self._seconds, self._callback = seconds, callback
        self._last = self._loop.time()
        self._timer = self._loop.call_later(seconds, self._check)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._timer.cancel()
        # Both lead back here, and the cycle would keep a request's prompt until the garbage collector ran.
        del self._timer, self._callback

    def touch(self) -> None:
        self._last = self._loop.time()

    def _check(self) -> None:
        remaining = self._last + self._seconds - self._loop.time()
        # uvloop's clock and timers count in milliseconds.
        expired = remaining < 0.002
        self._timer = self._loop.call_later(self._seconds if expired else remaining, self._check)
        if expired:
            self._callback()
