"""SIGHUP asks for a reload. It must neither kill a process that is still starting, nor be lost."""

import asyncio
import signal
from collections.abc import Callable


def postpone_reloads() -> None:
    """The kernel keeps a blocked signal pending, even across `exec`, until `handle_reloads` is called."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})


def handle_reloads(reload: Callable[[], object]) -> None:
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGHUP})
