"""For threads, which share the interpreter with the event loop."""

import asyncio
import threading

# Ending an answer takes up to this many rounds of the loop. A thread should delay only one of them.
ROUNDS = 4


def wait_for_loop(loop: asyncio.AbstractEventLoop, seconds: float) -> None:
    """Blocks for a few rounds of the loop, for so long at most. The busier it is, the less a thread does."""
    came_round = threading.Event()

    def count(rounds: int) -> None:
        if rounds < ROUNDS:
            loop.call_soon(count, rounds + 1)
        else:
            came_round.set()

    loop.call_soon_threadsafe(count, 1)
    came_round.wait(seconds)
