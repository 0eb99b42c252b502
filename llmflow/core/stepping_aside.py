"""Lets a view give its place in the admin queue to another request while it waits for some other server."""

import contextlib
from collections.abc import Callable
from contextvars import ContextVar

# Whatever runs the view sets this. Enter it outside any transaction, and make no query inside it.
step_aside: ContextVar[Callable[[], contextlib.AbstractContextManager[None]]] = ContextVar(
    "step_aside", default=contextlib.nullcontext
)
