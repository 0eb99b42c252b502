"""Runs the work that a process repeats in the background."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass, field

from prometheus_client import Gauge

from llmflow.core.db.queries import DatabaseUnavailable

logger = logging.getLogger(__name__)

# A job that keeps crashing doubles its pause from the first of these up to the second.
BACK_OFF_SECONDS = (1.0, 30.0)

_last_success = Gauge(
    "llmflow_job_last_success_time", "When it last ended well", ["name"], multiprocess_mode="livemax"
)


@dataclass(eq=False)
class Job:
    name: str
    work: Callable[[], Awaitable[object]]
    # The seconds from the end of one run to the start of the next. With None, it runs only when woken.
    interval: float | Callable[[], float | None] | None
    _: KW_ONLY
    at_start: bool = False
    at_stop: bool = False
    on_one_replica: bool = False
    _woken: asyncio.Event = field(default_factory=asyncio.Event, init=False)
    _crashes: int = field(default=0, init=False)
    _lacks_database: bool = field(default=False, init=False)

    def wake(self) -> None:
        """Runs it now or, if it is running, once more straight afterwards."""
        self._woken.set()

    @property
    def pause(self) -> float | None:
        interval = self.interval() if callable(self.interval) else self.interval
        if interval is None or not self._crashes:
            return interval
        shortest, longest = BACK_OFF_SECONDS
        return max(interval, min(shortest * 2 ** min(self._crashes - 1, 16), longest))

    async def wait(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.pause):
                await self._woken.wait()
        self._woken.clear()

    async def run_once(self) -> None:
        try:
            await self.work()
        except DatabaseUnavailable as error:
            # No back-off here, so that the gateway recovers as soon as the database does.
            if not self._lacks_database:
                logger.error("the job %s cannot use the database: %s", self.name, error)
            self._lacks_database = True
        except Exception:
            logger.exception("the job %s failed, and will run again", self.name)
            self._crashes += 1
        else:
            if self._lacks_database:
                logger.info("the job %s works again", self.name)
            self._crashes, self._lacks_database = 0, False
            _last_success.labels(self.name).set_to_current_time()


class JobRunner:
    """Each job has a task of its own, so one that hangs delays no other."""

    def __init__(self, is_leader: Callable[[], bool] = lambda: True) -> None:
        """`is_leader` is true on the replica that runs the jobs which are `on_one_replica`."""
        self._is_leader = is_leader
        self._tasks: dict[Job, asyncio.Task[None]] = {}

    def start(self, *jobs: Job) -> None:
        for job in jobs:
            if job.at_start:
                job.wake()
            self._tasks[job] = asyncio.create_task(self._repeat(job))

    def cancel(self, *jobs: Job) -> None:
        for job in jobs:
            self._tasks.pop(job).cancel()

    async def stop(self) -> None:
        """Cancels every job, and then runs those that are `at_stop` for the last time."""
        tasks = dict(self._tasks)
        self.cancel(*tasks)
        await asyncio.gather(*tasks.values(), return_exceptions=True)
        for job in tasks:
            if job.at_stop:
                await job.run_once()

    async def _repeat(self, job: Job) -> None:
        while True:
            await job.wait()
            if not job.on_one_replica or self._is_leader():
                await job.run_once()
