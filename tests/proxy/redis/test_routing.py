"""Routes and engine slots, whichever replica a request comes to."""

import asyncio

import pytest

from fairshare.tickets import Ticket
from tests.proxy.redis.test_queue import Replica, caught_up
from tests.support.clock import Clock, eventually
from tests.support.configuration import model, pool

SERVERS = [f"http://gpu{number}.example" for number in range(3)]


@pytest.fixture
async def both(join, configure):
    config = configure(pool(capacity=12), model(*SERVERS, upstream="max_active = 4"))
    started = [await join(lambda client: Replica(client, config, Clock())) for _ in range(2)]
    yield started
    for replica in started:
        replica.queue.stop_timer()


def send(replica, servers=SERVERS, **fields):
    ticket = Ticket(org="north", team="lab", person="one", servers=servers, **fields)
    replica.heard[ticket] = asyncio.Queue()
    replica.submit(ticket)
    return ticket


def send_pinned(replica, scope):
    return send(replica, SERVERS[:1], cache_scope=scope, conversation=["talk"], engine_slots={SERVERS[0]: 4})


async def answered(replica, ticket):
    dispatch = await replica.decision(ticket)
    replica.queue.prompt_was_read(ticket)
    replica.queue.finish(ticket)
    await replica.client.ask("ping")
    return dispatch


async def servers_of(replica, names):
    return {name: (await answered(replica, send(replica, conversation=[name]))).server for name in names}


async def test_a_conversation_returns_to_its_server_through_any_replica_and_under_a_new_scheduler(both):
    first, second = both
    homes = await servers_of(first, "abc")
    assert set(homes.values()) == set(SERVERS)
    assert await servers_of(second, "cba") == homes
    await caught_up(*both)
    await first.client.close()
    await eventually(lambda: second.queue.is_scheduling)
    assert await servers_of(second, "bac") == homes


async def test_a_paused_stream_returns_to_its_server(both):
    replica = both[1]
    stream = send(replica, streams=True)
    home = (await replica.decision(stream)).server
    await replica.decision(send(replica, [home]))
    stream.paused = True
    replica.submit(stream)
    assert (await replica.decision(stream)).server == home


async def test_a_slot_is_its_scopes_on_every_replica(both):
    first, second = both
    turns = [(first, "ann"), (second, "bob"), (second, "ann"), (first, "bob")]
    given = [await answered(replica, send_pinned(replica, scope)) for replica, scope in turns]
    assert [(each.engine_slot, each.may_reuse) for each in given] == [
        (0, False),
        (1, False),
        (0, True),
        (1, True),
    ]


async def test_a_roaming_request_does_not_overtake_one_on_another_replica(both):
    first, second = both
    await answered(second, send_pinned(second, "ann"))
    warm = send_pinned(second, "ann")
    assert (await second.decision(warm)).may_reuse
    wide = send(first, SERVERS[:1], slots=2)
    await caught_up(*both)
    assert first.heard[wide].empty()
    second.queue.prompt_was_read(warm)
    assert (await first.decision(wide)).engine_slot is None
