"""An upstream with fixed slots and no priorities, in this process or in one that can be killed."""

import asyncio
import contextlib
import sys
from pathlib import Path

from tests.support.clock import eventually
from tests.support.engine import FakeEngine, answer
from tests.support.processes import answers, free_port, running, wait_until


class Slots:
    """A reply for `FakeEngine`. What does not fit waits in order of arrival.

    A request runs for `seconds`, or until `finish_oldest`. It is known by its "user" field.
    """

    def __init__(self, count, seconds=None):
        self.count = count
        self.started, self.running, self.waiting = [], [], 0
        self._free, self._seconds = asyncio.Semaphore(count), seconds
        self._changed = asyncio.Event()

    async def __call__(self, request):
        run = ((await request.json())["user"], asyncio.Event())
        self.waiting += 1
        try:
            await self._free.acquire()
        finally:
            self.waiting -= 1
        self.started.append(run[0])
        self.running.append(run)
        self._changed.set()
        try:
            await (run[1].wait() if self._seconds is None else asyncio.sleep(self._seconds))
        finally:
            self.running.remove(run)
            self._free.release()
        return await answer()(request)

    async def filled(self):
        """The gateway counts a request before it arrives here, and a late one would pass for a turnover."""
        await eventually(lambda: len(self.running) == self.count)

    def finish_oldest(self):
        next(end for _, end in self.running if not end.is_set()).set()

    def finish_all(self):
        self._seconds = 0
        for _, end in self.running:
            end.set()

    async def turn_over(self):
        """Finishes one request, and says whose takes the slot."""
        self._changed.clear()
        self.finish_oldest()
        await asyncio.wait_for(self._changed.wait(), 60)
        return self.started[-1]


@contextlib.contextmanager
def slots_server(log, count, seconds):
    """Gives the server's URL and its process."""
    port = free_port()
    command = [sys.executable, "-m", "tests.support.slots", port, count, seconds]
    with running(command, log, cwd=Path(__file__).parent.parent.parent) as process:
        url = f"http://127.0.0.1:{port}"
        wait_until(lambda: answers(f"{url}/health"), process, log)
        yield url, process


async def main(port, count, seconds):
    engine = await FakeEngine().start(int(port))
    engine.reply = Slots(int(count), float(seconds))
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
