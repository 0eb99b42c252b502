"""Many clients over real HTTP."""

import asyncio
import contextlib
import json
import time
from dataclasses import dataclass, field

import aiohttp

from tests.support.clock import eventually
from tests.support.configuration import ENGINE_KEY, MASTER_KEY


@dataclass
class Result:
    """One request as its client saw it. The times are on the monotonic clock."""

    user: str
    sent_at: float
    status: int = 0
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    first_byte_at: float | None = None
    ended_at: float | None = None

    @property
    def whole(self):
        return self.status == 200 and self.ended_at is not None and b'"error"' not in self.body

    def json(self):
        return json.loads(self.body)


class Route:
    """A way to the model: through the gateway with a key for each user, or straight to the engine."""

    def __init__(self, session, url, model, keys):
        self.results = []
        self._session, self._url, self._model, self._keys = session, url, model, keys
        self._tasks = []

    def send(self, user, **fields):
        return self._spawn(self._send(user, fields))

    def keep_sending(self, user, clients, **fields):
        """Each client sends its next request as soon as it has its answer."""

        async def client():
            while True:
                await self._send(user, fields)

        for _ in range(clients):
            self._spawn(client())

    async def _send(self, user, fields):
        body = {"model": self._model, "messages": [{"role": "user", "content": "Count."}], "user": user}
        headers = {"authorization": f"Bearer {self._keys.get(user, ENGINE_KEY)}"}
        self.results.append(result := Result(user, time.monotonic()))
        url = f"{self._url}/v1/chat/completions"
        async with self._session.post(url, json=body | fields, headers=headers) as response:
            result.status, result.headers = response.status, response.headers
            async for piece in response.content.iter_any():
                result.first_byte_at = result.first_byte_at or time.monotonic()
                result.body += piece
        result.ended_at = time.monotonic()
        return result

    async def pool(self):
        """The gateway's view of its one pool."""
        headers = {"authorization": f"Bearer {MASTER_KEY}"}
        async with self._session.get(f"{self._url}/admin/fairshare", headers=headers) as response:
            (only,) = (await response.json())["data"]
        return only

    async def queued(self):
        return (await self.pool())["queued"]

    async def has(self, **counts):
        return counts.items() <= (await self.pool()).items()

    async def metric(self, name):
        """The sum of a series, of the gateway or of the engine."""
        headers = {"authorization": f"Bearer {ENGINE_KEY}"}
        async with self._session.get(f"{self._url}/metrics", headers=headers) as response:
            lines = (await response.text()).splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.split("{")[0].split(" ")[0] == name)

    def _spawn(self, work):
        self._tasks.append(asyncio.create_task(work))
        return self._tasks[-1]

    async def leave(self):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


@contextlib.asynccontextmanager
async def route_to(url, model, keys):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        route = Route(session, url, model, keys)
        try:
            yield route
        finally:
            await route.leave()


@contextlib.asynccontextmanager
async def through(served, **teams):
    """Each keyword is a user, who gets a key of their own in that team."""
    keys = {user: await asyncio.to_thread(served.new_key, team) for user, team in teams.items()}
    async with route_to(served.url, "chat", keys) as route:
        yield route


def straight_to(url):
    return route_to(url, "smollm2", {})


async def next_to_start(route, waiting, flood, late):
    """Two slots run the flood's streams and four more wait; then a latecomer asks. Who gets a freed slot?

    `waiting` counts the requests in the queue. `flood` and `late` are the fields of their requests.
    """

    async def queue_holds(count):
        return await waiting() == count

    def started():
        return [result.user for result in route.results[2:] if result.first_byte_at]

    first, _ = (route.send("flood", stream=True, **flood) for _ in range(2))
    await eventually(lambda: sum(bool(result.first_byte_at) for result in route.results) == 2)
    for _ in range(4):
        route.send("flood", stream=True, **flood)
    await eventually(lambda: queue_holds(4))
    route.send("late", stream=True, **late)
    await eventually(lambda: queue_holds(5))
    first.cancel()
    (user,) = await eventually(started)
    return user
