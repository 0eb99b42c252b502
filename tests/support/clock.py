import asyncio
import inspect
import time


class Clock:
    """A monotonic clock that moves only when told to."""

    def __init__(self, now=1000.0):
        self.now = now

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds


async def eventually(condition, timeout=60):
    """Waits for work on another task, thread or process. The timeout only keeps a failure from hanging."""
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if result := await result if inspect.isawaitable(result) else result:
            return result
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.01)
