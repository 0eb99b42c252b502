"""Whose fault it is: the server's, the client's, the gateway's, or nobody's."""

import asyncio
import itertools
import resource
from unittest.mock import AsyncMock

import pytest
from aiohttp import web

from proxy.engines import health, servers
from proxy.engines.breaker import Cause
from proxy.scheduling.tickets import TicketHolder
from tests.support.clock import Clock, eventually
from tests.support.configuration import model, pool
from tests.support.engine import answer, delta, error, hang_up, in_turn, never, replay, stream

FOR_EVER = asyncio.Event
SETTINGS = 'health { interval = "1h" }'


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(health, "POLL_SECONDS", 0.005)
    monkeypatch.setattr(servers, "RECHECK_SECONDS", 0.01)


@pytest.fixture
async def second(start_engine):
    return await start_engine()


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def start(start_gateway, clock):
    async def with_servers(*engines, settings=SETTINGS, more=""):
        served = model(*(engine.url for engine in engines), upstream="max_active = 8", engine=None)
        gateway = await start_gateway(pool(capacity=8), served, settings, more, clock=clock)
        gateway.server = gateway.gateway.cluster.servers[engines[0].url]
        return gateway

    return with_servers


def behaves(engine, reply):
    """To clients and to probes alike."""
    engine.reply = engine.on_probe = reply


def is_healthy(gateway):
    return gateway.metric("llmflow_upstream_healthy", base_url=gateway.server.base_url) == 1


def is_probing(gateway):
    return gateway.server.health._probing and not gateway.server.health._probing.done()


async def ticking(clock, condition, seconds=1):
    await eventually(lambda: clock.advance(seconds) or condition())


async def give_up(gateway, engine, clock, times=3, **fields):
    for _ in range(times):
        seen = len(engine.received)
        reply = gateway.chat(**fields)
        await eventually(lambda seen=seen: len(engine.received) > seen)
        await asyncio.sleep(0.01)
        clock.advance(2)
        await reply.disconnect()


async def test_an_engine_that_was_gone_between_two_checks_is_back_without_waiting_for_one(start, engine):
    gateway = await start(engine)
    await engine.stop()
    await asyncio.gather(*(gateway.chat().task for _ in range(6)))
    assert not is_healthy(gateway)
    await engine.start(engine.port)
    await eventually(lambda: is_healthy(gateway))
    assert (await gateway.chat()).status == 200


@pytest.mark.parametrize("failing", [error(500), error(401), error(502), error(503), hang_up()])
async def test_a_failing_server_is_taken_out_and_is_back_as_soon_as_it_works(start, engine, second, failing):
    gateway = await start(engine, second)
    behaves(engine, failing)
    assert [(await gateway.chat()).status for _ in range(5)] == [200] * 5
    await eventually(lambda: not is_healthy(gateway))
    assert len(engine.received) == 3
    behaves(engine, answer())
    await eventually(lambda: is_healthy(gateway))


@pytest.mark.parametrize("failing", [error(500), error(403), error(502), error(504), hang_up()])
async def test_a_request_that_fails_on_only_one_server_cannot_take_it_out(start, engine, second, failing):
    gateway = await start(engine, second)
    engine.reply, engine.on_probe = failing, answer()
    for _ in range(5):
        assert (await gateway.chat()).status == 200
        await eventually(lambda: not is_probing(gateway))
    assert (is_healthy(gateway), len(engine.received)) == (True, 5)


async def test_an_only_server_that_fails_everything_is_taken_out_by_its_probes(start, engine):
    gateway = await start(engine)
    behaves(engine, error(500))
    for _ in range(3):
        await gateway.chat()
    for _ in range(3):
        assert is_healthy(gateway)
        await gateway.server.check()
        await eventually(lambda: not is_probing(gateway))
    assert not is_healthy(gateway)


async def test_a_model_that_serves_only_embeddings_is_not_blamed_for_chats(start, engine, second):
    gateway = await start(engine, second)
    behaves(engine, lambda request: (answer() if request.path == "/v1/embeddings" else error(500))(request))
    for _ in range(4):
        await gateway.chat()
        await eventually(lambda: not is_probing(gateway))
    assert is_healthy(gateway)


@pytest.mark.parametrize(
    "stalled",
    [
        never,
        lambda: stream(FOR_EVER()),
        lambda: stream(delta(""), FOR_EVER()),
        lambda: stream(b":\n\n", FOR_EVER()),
    ],
    ids=["no headers", "headers", "a first event", "a comment"],
)
async def test_a_server_that_answers_nothing_while_clients_leave_is_taken_out(start, engine, clock, stalled):
    gateway = await start(engine)
    behaves(engine, stalled())
    await give_up(gateway, engine, clock, stream=True)
    await ticking(clock, lambda: not is_healthy(gateway), 20)
    assert (await gateway.chat()).error["code"] == "no_healthy_upstream"


async def test_a_hung_only_server_is_unhealthy_until_it_answers_a_new_probe(start, engine, clock):
    settings = 'health {\ninterval = "1h"\ntimeout = "300ms"\n}\nlimits { upstream_header_timeout = "20ms" }'
    gateway = await start(engine, settings=settings)
    behaves(engine, never())
    assert (await gateway.chat()).status == 504
    clock.advance(1)
    await gateway.server.check()
    await ticking(clock, lambda: not is_healthy(gateway))
    behaves(engine, answer())
    await eventually(lambda: is_healthy(gateway))


async def test_new_requests_go_elsewhere_while_a_probe_is_left_waiting(start, engine, second, clock):
    gateway = await start(engine, second)
    behaves(engine, never())
    await give_up(gateway, engine, clock)
    await ticking(clock, lambda: gateway.server.health.is_suspect)
    assert ((await gateway.chat()).status, is_healthy(gateway)) == (200, True)


async def test_clients_that_leave_long_answers_cannot_take_a_sound_server_out(start, engine, clock):
    gateway, probe = await start(engine), AsyncMock(side_effect=answer())
    engine.reply, engine.on_probe = never(), probe
    await give_up(gateway, engine, clock, times=6)
    await eventually(lambda: probe.await_count and not is_probing(gateway))
    assert is_healthy(gateway)


async def test_a_probe_that_may_be_queued_behind_a_long_answer_condemns_nobody(start, engine, clock):
    gateway = await start(engine)
    behaves(engine, never())
    gateway.chat()
    await eventually(lambda: engine.running)
    await give_up(gateway, engine, clock)
    for _ in range(10):
        clock.advance(50)
        await asyncio.sleep(0.01)
    assert (is_probing(gateway), is_healthy(gateway)) == (True, True)


@pytest.mark.parametrize("is_working", [True, False])
async def test_an_engines_own_counters_tell_a_full_server_from_a_stalled_one(
    start, engine, clock, is_working
):
    gateway, tokens = await start(engine), itertools.count(step=is_working)
    gateway.server.health._read_progress = AsyncMock(side_effect=lambda: b"%d" % next(tokens))
    behaves(engine, never())
    gateway.chat()
    await eventually(lambda: engine.running)
    clock.advance(15)
    await gateway.server.check()
    assert is_probing(gateway)
    await ticking(clock, lambda: not is_probing(gateway), 0 if is_working else 20)
    assert is_healthy(gateway) == is_working


async def test_a_stalled_servers_comments_do_not_keep_a_stream_waiting(start, engine, clock):
    async def comments(request):
        response = await stream()(request)
        while True:
            await response.write(b":\n\n")
            await asyncio.sleep(0.005)

    gateway = await start(engine, more='limits { upstream_idle_timeout = "200ms" }')
    behaves(engine, comments)
    reply = gateway.chat(stream=True)
    await eventually(lambda: engine.running)
    clock.advance(15)
    await gateway.server.check()
    await ticking(clock, lambda: not is_healthy(gateway), 200)
    assert (await reply).error["code"] == "upstream_timeout"


@pytest.mark.parametrize(
    "busy",
    [error(429, "Slow down."), error(503, "The engine is currently busy. Slow down.")],
    ids=["429", "503"],
)
async def test_a_busy_server_gets_a_growing_pause_before_each_retry_and_stays_in(
    start, engine, monkeypatch, caplog, busy
):
    monkeypatch.setattr(TicketHolder, "delay", pause := AsyncMock())
    gateway = await start(engine)
    behaves(engine, busy)
    replies = [await gateway.chat() for _ in range(4)]
    assert {(reply.status, "Slow down." in reply.error["message"]) for reply in replies} == {(503, True)}
    first, then, *rest = (call.args[0] for call in pause.await_args_list)
    assert (0 < first < then, len(rest), is_healthy(gateway)) == (True, 6, True)
    assert "Slow down" not in caplog.text


async def test_the_pause_is_what_the_server_asks_for_and_a_stop_ends_it(start, engine, monkeypatch):
    async def full(request):
        return web.Response(status=503, headers={"Retry-After": "3600"})

    monkeypatch.setattr("proxy.pipeline.retries.MAX_DELAY_SECONDS", 600)
    gateway = await start(engine)
    engine.reply = in_turn(full, answer())
    reply = gateway.chat()
    await eventually(lambda: gateway.metric("llmflow_upstream_retries_total"))
    await asyncio.sleep(0.05)
    gateway.gateway.stop_admitting()
    assert ((await reply).error["code"], len(engine.received)) == ("shutting_down", 1)


@pytest.mark.parametrize("is_producing", [True, False])
async def test_slow_health_checks_count_only_against_a_server_that_produces_nothing(
    start, engine, clock, monkeypatch, is_producing
):
    gateway = await start(engine)
    await gateway.chat()
    clock.advance(0 if is_producing else 4000)
    monkeypatch.setattr(gateway.server.client, "send", AsyncMock(side_effect=TimeoutError))
    for _ in range(3):
        await gateway.server.check()
    assert is_healthy(gateway) == is_producing


async def test_a_plain_answer_that_is_too_long_for_a_working_server_is_not_made_again(start, engine, second):
    gateway = await start(engine, second, more='limits { upstream_header_timeout = "200ms" }')
    engine.reply = stream(delta("one"), gate := asyncio.Event(), delta("two"), FOR_EVER())
    await (other := gateway.chat(stream=True)).until(b"one")
    gate.set()
    await other.until(b"two")
    await other.disconnect()
    engine.reply = never()
    assert ((await gateway.chat()).status, second.received) == (504, [])


async def test_the_gateways_own_lack_of_descriptors_counts_against_no_server(start, engine, caplog):
    gateway = await start(engine)
    await gateway.chat()
    await eventually(lambda: gateway.server.client._idle)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    gateway.server.client.close()
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        replies = [await gateway.chat() for _ in range(10)]
        for _ in range(3):
            await gateway.server.check()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert {(reply.status, reply.error["code"]) for reply in replies} == {(503, "gateway_overloaded")}
    assert (is_healthy(gateway), "short of connections" in caplog.text) == (True, True)
    assert (await gateway.chat()).status == 200


async def test_a_server_that_says_it_has_no_such_model_is_out_until_it_has(start, engine, second):
    gateway = await start(engine, second)
    behaves(engine, replay("vllm-unknown-model"))
    replies = await asyncio.gather(*(gateway.chat() for _ in range(30)))
    assert {reply.status for reply in replies} == {200}
    await eventually(lambda: not is_healthy(gateway))
    behaves(engine, answer())
    await eventually(lambda: is_healthy(gateway))


async def test_a_404_that_a_request_brought_about_takes_no_server_out(start, engine):
    gateway = await start(engine)
    engine.reply, engine.on_probe = replay("vllm-unknown-model"), answer()
    for _ in range(4):
        await gateway.chat()
        await eventually(lambda: not is_probing(gateway))
    assert (is_healthy(gateway), len(engine.received)) == (True, 4)


@pytest.mark.parametrize(
    ("listed", "is_right"), [({"id": "other"}, False), ({"id": "other", "aliases": ["smollm2"]}, True)]
)
async def test_a_llamacpp_that_lists_another_model_gets_no_work(start, engine, second, listed, is_right):
    second.pose_as("llamacpp")
    engine.models = [listed | {"owned_by": "llamacpp"}]
    gateway = await start(engine, second)
    assert ((await gateway.chat()).status, bool(engine.received)) == (200, is_right)
    engine.pose_as("llamacpp")
    await eventually(lambda: is_healthy(gateway))


async def test_an_only_llamacpp_serves_under_any_name_until_it_has_been_seen_with_the_right_one(
    start, engine
):
    engine.models = other = [{"id": "file.gguf", "owned_by": "llamacpp"}]
    gateway = await start(engine)
    assert (await gateway.chat()).status == 200
    engine.pose_as("llamacpp")
    await gateway.server.check()
    engine.models = other
    await gateway.server.check()
    assert (await gateway.chat()).error["code"] == "no_healthy_upstream"


async def test_a_server_that_lacks_one_of_its_models_goes_on_serving_the_other(start, engine, second):
    engine.pose_as("vllm")
    second.models = [{"id": name, "owned_by": "vllm"} for name in ("smollm2", "adapter")]
    adapted = model(engine.url, second.url, name="adapted", engine=None).replace("smollm2", "adapter")
    gateway = await start(engine, second, more=f"retries = 0\n{adapted}")
    assert [(await gateway.chat(model=name)).status for name in ("adapted", "chat")] == [200, 200]
    assert [[each.body["model"] for each in server.received] for server in (engine, second)] == [
        ["smollm2"],
        ["adapter"],
    ]


@pytest.mark.parametrize("cause", [Cause.FAILING, Cause.STALLED, Cause.DOWN])
@pytest.mark.parametrize("is_true_here", [True, False])
async def test_what_another_replica_finds_is_checked_at_once(start, engine, cause, is_true_here):
    gateway, passed_on = await start(engine), []
    gateway.server.on_finding = lambda *finding: passed_on.append(finding)
    behaves(engine, answer())
    await gateway.server.check()
    if is_true_here and cause is Cause.DOWN:
        await engine.stop()
    elif is_true_here:
        behaves(engine, error(500))
    gateway.gateway.cluster.hear(engine.url, cause.value)
    await eventually(lambda: gateway.server.health.reported is None)
    if is_true_here:
        await eventually(lambda: passed_on == [(engine.url, cause)])
    else:
        await gateway.server.check()
    assert is_healthy(gateway) != is_true_here


async def test_a_trial_that_worked_on_another_replica_counts_here(start, engine, clock):
    gateway = await start(engine)
    gateway.server.breaker.open(Cause.FAILING, clock())
    gateway.gateway.cluster.hear(engine.url, None)
    assert is_healthy(gateway)
