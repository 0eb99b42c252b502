"""A server that is new under load is soon proved to resume, and answers wait for that."""

import asyncio

import pytest

from proxy.engines.servers import PROBE_SLOT_SECONDS
from proxy.pipeline import pauses
from tests.proxy.pipeline.test_pauses import said
from tests.support.clock import Clock, eventually
from tests.support.configuration import model
from tests.support.engine import after
from tests.support.joining import join
from tests.support.simulated import say, until_probed, words

POOL = 'pool "main" {\nreclaim_after = "1h"\nqueue_timeout = "1h"\n}\nhealth { interval = "1h" }'


class Slow:
    """A simulated server of two slots, whose probes wait until `gate` is set."""

    @classmethod
    async def start(cls, start_simulated):
        slow = cls()
        slow.gate, slow.engine = asyncio.Event(), await start_simulated("llamacpp", slots=2)
        slow.engine.on_probe = after(slow.gate, slow.engine.on_probe)
        return slow


@pytest.mark.parametrize("ending", ["proved", "out of time"])
async def test_probes_that_outlast_a_check_get_a_slot_for_a_while(start_gateway, start_simulated, ending):
    slow, clock = await Slow.start(start_simulated), Clock()
    slow.engine.allowance = 1
    gateway = await start_gateway(POOL, model(slow.engine.url, engine="llamacpp"), clock=clock)
    server, queue = gateway.gateway.cluster.servers[slow.engine.url], gateway.gateway.dispatcher.pools["main"]
    await server.check()
    for _ in range(2):
        gateway.chat(stream=True)
    await eventually(lambda: queue.snapshot().waiting)
    assert (queue.snapshot().held, queue.snapshot().capacity) == (1, 2)
    if ending == "proved":
        slow.gate.set()
    else:
        clock.advance(PROBE_SLOT_SECONDS)
        await server.check()
    await eventually(lambda: queue.snapshot().held == 2)
    assert server.can_resume("smollm2", "chat") == (ending == "proved")


async def test_a_stream_outwaits_max_pause_for_the_probe_of_the_only_server_left(
    start_gateway, start_simulated, configure, monkeypatch
):
    monkeypatch.setattr(pauses, "PROBE_PATIENCE_SECONDS", 0.01)
    first, slow, clock = (
        await start_simulated("llamacpp", slots=2),
        await Slow.start(start_simulated),
        Clock(),
    )
    gateway = await start_gateway(POOL, model(first.url, engine="llamacpp"), clock=clock)
    await until_probed(gateway)
    first.allowance = 3
    reply = gateway.chat(stream=True, messages=say(words(20)))
    await reply.until(b"w3")
    await gateway.gateway.reload(configure(POOL, model(first.url, slow.engine.url, engine="llamacpp")))
    server, waits = gateway.gateway.cluster.servers[slow.engine.url], []

    async def find_resume(*arguments, find=server.find_resume):
        clock.advance(10 * (len(waits) < 6))
        if len(waits) == 6:
            slow.gate.set()
        waits.append(await find(*arguments))
        return waits[-1]

    monkeypatch.setattr(server, "find_resume", find_resume)
    await eventually(lambda: server.was_reached)
    await first.kill()
    await gateway.gateway.cluster.servers[first.url].check()
    await asyncio.wait_for(reply.task, 20)
    assert (said(reply), reply.events[-1], waits[:6]) == (words(20), "[DONE]", [None] * 6)


async def test_a_server_that_joins_gets_work_at_once_and_leaves_a_slot_until_it_is_proved(
    start_gateway, start_simulated, joinable
):
    slow = await Slow.start(start_simulated)
    slow.engine.allowance = 1
    gateway = await start_gateway(POOL, joinable())
    await join(gateway, "new", slow.engine.url, max_active=2)
    queue = gateway.gateway.dispatcher.pools["main"]
    for _ in range(2):
        gateway.chat(stream=True)
    await eventually(lambda: queue.snapshot().waiting)
    assert (queue.snapshot().held, queue.snapshot().capacity) == (1, 2)
    slow.gate.set()
    await eventually(lambda: queue.snapshot().held == 2)
    assert gateway.gateway.cluster.servers[slow.engine.url].can_resume("smollm2", "completions")
