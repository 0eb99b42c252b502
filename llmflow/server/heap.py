"""Gives the memory that a flood has left free back to the system."""

import gc
from collections.abc import Callable

from llmflow.core import allocator
from llmflow.core.jobs import Job

SECONDS = 2
# A full collection delays the next request, so it happens once in so many runs.
RUNS_BETWEEN_FULL_COLLECTIONS = 15


def job(is_idle: Callable[[], bool]) -> Job:
    runs, has_grown = RUNS_BETWEEN_FULL_COLLECTIONS, False

    def note_growth(phase: str, collection: dict[str, int]) -> None:
        """Python starts a collection once so many more objects have been made than freed."""
        nonlocal has_grown
        is_garbage = collection["collected"] > gc.get_threshold()[0] / 2
        if phase == "stop" and collection["generation"] == 0 and not is_garbage:
            has_grown = True
            allocator.set_surge("growth", True)

    async def give_back() -> None:
        nonlocal runs, has_grown
        allocator.set_surge("growth", has_grown)
        # Python collects only as it allocates, so a quiet process would keep its garbage for good.
        if runs >= RUNS_BETWEEN_FULL_COLLECTIONS and is_idle() and not has_grown:
            runs = 0
            gc.collect()
            allocator.empty_caches()
        runs, has_grown = runs + 1, False
        allocator.give_back_free_pages()

    gc.callbacks.append(note_growth)
    return Job("give-back-memory", give_back, SECONDS)
