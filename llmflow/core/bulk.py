"""Sockets that bring much data take turns, so that however many do, the event loop comes round quickly."""

import asyncio
from collections import deque
from collections.abc import Callable
from weakref import WeakKeyDictionary

# So many go on in each round of the loop. One read takes up to a few milliseconds.
SOCKETS_AT_ONCE = 2

_waiting: WeakKeyDictionary[asyncio.AbstractEventLoop, deque[Callable[[], object]]] = WeakKeyDictionary()


def is_contended() -> bool:
    return asyncio.get_running_loop() in _waiting


def wait_for_turn(resume: Callable[[], object]) -> None:
    """Stop reading first. `resume` is called even if the socket has closed by then."""
    loop = asyncio.get_running_loop()
    if loop not in _waiting:
        _waiting[loop] = deque()
        loop.call_soon(_resume_some, loop)
    _waiting[loop].append(resume)


def _resume_some(loop: asyncio.AbstractEventLoop) -> None:
    waiting = _waiting[loop]
    for _ in range(min(SOCKETS_AT_ONCE, len(waiting))):
        loop.call_soon(waiting.popleft())
    if waiting:
        loop.call_soon(_resume_some, loop)
    else:
        del _waiting[loop]
