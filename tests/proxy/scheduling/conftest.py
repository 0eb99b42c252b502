import pytest

from tests.support.clock import Clock, eventually
from tests.support.configuration import model, pool
from tests.support.slots import Slots


class Cluster:
    """One server with fixed slots, a clock that stands still, and a key named after each team."""

    def __init__(self, gateway, slots, clock, keys):
        self.gateway, self.slots, self.clock, self.keys = gateway, slots, clock, keys
        self.queue = gateway.gateway.dispatcher.pools["main"]

    async def run(self, team, **fields):
        """Sends a request, and waits until the engine has it."""
        started = len(self.slots.started)
        reply = self.send(team, **fields)
        await eventually(lambda: len(self.slots.started) > started)
        return reply

    async def enqueue(self, team, **fields):
        waiting = self.queue.snapshot().waiting
        reply = self.send(team, **fields)
        await eventually(lambda: self.queue.snapshot().waiting > waiting)
        return reply

    def send(self, team, **fields):
        return self.gateway.chat(key=self.keys[team], **{"user": team} | fields)

    def advance(self, seconds):
        self.clock.advance(seconds)
        self.queue.tick()

    async def record_of(self, reply):
        (record,) = [row for row in await self.gateway.records() if row.id == reply.headers["x-request-id"]]
        return record


@pytest.fixture
def start_cluster(start_gateway, engine):
    async def start(count, settings="", *parts):
        clock, engine.reply = Clock(), Slots(count)
        served = pool(capacity=count, extra=settings), model(engine.url, upstream=f"max_active = {count}")
        gateway = await start_gateway(*served, *parts, clock=clock)
        keys = {team: await gateway.new_key(team) for team in ("nlp", "vision", "chem")}
        return Cluster(gateway, engine.reply, clock, keys)

    return start
