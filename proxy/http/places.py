"""Bounds how many calls about files and batches go on at once, for each caller and in all."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import TypeVar
from weakref import WeakValueDictionary

from accounts.callers import Caller
from llmflow.core.db.queries import run_query
from proxy.batches.models import Owner
from proxy.errors import ApiError
from proxy.limits import memory

T = TypeVar("T")


class Places:
    wait_seconds: float = 10

    def __init__(self, what: str, *, person: int, key: int, team: int, org: int, in_all: int) -> None:
        self._what, self._bounds = what, (person, key, team, org, in_all)
        self._taken: WeakValueDictionary[tuple[int, object], asyncio.Semaphore] = WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def take(self, holder: memory.Holder) -> AsyncIterator[None]:
        """Narrowest first, so that whoever sends a flood waits behind themselves."""
        names = memory.person_of(holder), holder[-1], holder[:2], holder[0], None
        async with contextlib.AsyncExitStack() as taken:
            try:
                async with asyncio.timeout(self.wait_seconds):
                    for level, (name, bound) in enumerate(zip(names, self._bounds, strict=True)):
                        places = self._taken.setdefault((level, name), asyncio.Semaphore(bound))
                        await taken.enter_async_context(places)
            except TimeoutError:
                message = f"Too many {self._what} are going on. Send fewer at once."
                raise ApiError(429, "files_busy", message, retry_after=5) from None
            yield


transfers = Places("uploads and downloads", person=4, key=8, team=8, org=16, in_all=24)
# Fewer than the threads that run queries, so that keys can still be looked up.
queries = Places("calls about files and batches", person=1, key=2, team=2, org=2, in_all=2)


async def query_as(caller: Caller, work: Callable[[Owner], T]) -> T:
    async with queries.take(memory.holder_of(caller)):
        return await run_query(lambda: work(Owner.of(caller)))
