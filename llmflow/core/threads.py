"""For threads, which share the interpreter with the event loop."""

import asyncio
import threading


def wait_for_loop(loop: asyncio.AbstractEventLoop, seconds: float) -> None:
    """Blocks until the loop has come round, for so long at most. The busier it is, the less a thread does."""
    came_round = threading.Event()
    loop.call_soon_threadsafe(came_round.set)
    came_round.wait(seconds)
