"""Gives the memory that a flood has left free back to the system."""

import ctypes
import gc
import platform
from collections.abc import Callable

from llmflow.core.jobs import Job

SECONDS = 2
# A full collection stops every stream, so it waits for an idle moment, and happens once in so many runs.
RUNS_BETWEEN_FULL_COLLECTIONS = 15

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def tune_allocator() -> None:
    if not _glibc:
        return
    # Left alone, this rises to 32 MiB, and bodies leave holes in the heap. A socket's reads stay below it.
    _glibc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
    _glibc.mallopt(_M_TRIM_THRESHOLD, 8 << 20)
    # Each arena reserves 64 MiB of address space, and each thread would get its own.
    _glibc.mallopt(_M_ARENA_MAX, 2)


def job(is_idle: Callable[[], bool]) -> Job:
    runs = RUNS_BETWEEN_FULL_COLLECTIONS

    async def give_back() -> None:
        nonlocal runs
        runs += 1
        # Python collects only as it allocates, so a quiet process would keep its garbage for good.
        if runs > RUNS_BETWEEN_FULL_COLLECTIONS and is_idle():
            runs = 0
            gc.collect()
        else:
            gc.collect(1)
        if _glibc:
            _glibc.malloc_trim(0)

    return Job("give-back-memory", give_back, SECONDS)
