import asyncio

import pytest

from tests.support.clock import Clock, eventually
from tests.support.configuration import model, pool
from tests.support.engine import after, answer, delta, error, hang_up, never, stream

# After the first, only a test makes a health check.
NO_CHECKS = 'health { interval = "1h" }'


@pytest.fixture
async def second(start_engine):
    return await start_engine()


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
async def pair(start_gateway, engine, second, clock):
    upstreams = model(engine.url, second.url, upstream="max_active = 4")
    return await start_gateway(pool(capacity=8), upstreams, NO_CHECKS, clock=clock)


def breaker(gateway, upstream="gpu1"):
    name = "llmflow_upstream_breaker_state"
    (state,) = [
        state for state in ("closed", "open", "trial") if gateway.metric(name, upstream=upstream, state=state)
    ]
    return state


async def check(gateway, engine, times=1):
    for _ in range(times):
        await gateway.gateway.cluster.servers[engine.url].check()


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_server_that_fails_what_another_serves_is_taken_out(pair, engine, streamed):
    engine.reply = error(500)
    assert [(await pair.chat(stream=streamed)).status for _ in range(10)] == [200] * 10
    await eventually(lambda: breaker(pair) == "open")
    assert len(engine.received) == 3


@pytest.mark.parametrize(
    "reply", [error(500, "KeyError: 'x'"), error(400), hang_up()], ids=["500", "400", "cut"]
)
async def test_a_request_that_fails_everywhere_opens_no_breaker(pair, engine, second, reply):
    engine.reply = second.reply = reply
    assert all([(await pair.chat()).status >= 400 for _ in range(10)])
    assert [breaker(pair, "gpu1"), breaker(pair, "gpu2")] == ["closed", "closed"]


async def test_refused_connections_open_the_breaker_and_count_once_for_each_request(start_gateway, engine):
    gateway = await start_gateway(pool(), model(engine.url), NO_CHECKS)
    await engine.stop()
    replies = [await gateway.chat() for _ in range(4)]
    assert [reply.error["code"] for reply in replies] == ["upstream_unreachable"] * 2 + [
        "no_healthy_upstream"
    ] * 2
    assert (replies[-1].status, replies[-1].headers["retry-after"]) == (503, "5")


@pytest.fixture
async def on_trial(start_gateway, engine, clock):
    """The engine takes none of the gateway's probes, so only a request can show that it works again."""
    gateway = await start_gateway(pool(), model(engine.url), NO_CHECKS, "retries = 0", clock=clock)
    engine.reply = error(503)
    for _ in range(3):
        await gateway.chat()
    await eventually(lambda: breaker(gateway) == "open")
    await check(gateway, engine)
    assert breaker(gateway) == "open"
    clock.advance(30)
    await check(gateway, engine)
    assert breaker(gateway) == "trial"
    return gateway


async def test_a_trial_is_one_request_and_its_first_token_lets_the_rest_in(on_trial, engine):
    token = asyncio.Event()
    engine.reply = stream(token, delta("one"), asyncio.Event())
    for _ in range(3):
        on_trial.chat(stream=True)
    await eventually(lambda: engine.running and on_trial.metric("llmflow_queue_depth") == 2)
    token.set()
    await eventually(lambda: engine.running == 3)
    assert breaker(on_trial) == "closed"


async def test_a_failed_trial_opens_the_breaker_again_and_the_waiters_are_told(on_trial, engine):
    verdict = asyncio.Event()
    engine.reply = after(verdict, error(503))
    replies = [on_trial.chat() for _ in range(2)]
    await eventually(lambda: on_trial.metric("llmflow_queue_depth"))
    verdict.set()
    assert {(await reply).error["code"] for reply in replies} == {
        "upstream_unavailable",
        "no_healthy_upstream",
    }
    assert breaker(on_trial) == "open"


async def test_a_trial_whose_client_leaves_is_followed_by_another(on_trial, engine):
    engine.reply = never()
    leaving = on_trial.chat()
    await eventually(lambda: engine.running)
    await leaving.disconnect()
    engine.reply = answer()
    assert ((await on_trial.chat()).status, breaker(on_trial)) == (200, "closed")


async def test_capacity_and_reservations_follow_health(pair, engine, second):
    def figures():
        return pair.metric("llmflow_pool_capacity"), pair.metric("llmflow_reserved", org="north")

    engine.health_status = 503
    await check(pair, engine, times=3)
    await pair.chat()
    assert (figures(), len(second.received)) == ((4, 3), 1)
    engine.health_status = 200
    await check(pair, engine)
    assert figures() == (8, 6)


async def test_health_is_checked_in_the_background(start_gateway, engine):
    gateway = await start_gateway(pool(), model(engine.url), 'health { interval = "10ms" }')
    engine.health_status = 503
    await eventually(lambda: not gateway.metric("llmflow_upstream_healthy"))
    assert ((await gateway.chat()).error["code"], engine.received) == ("no_healthy_upstream", [])


async def test_a_draining_server_gets_nothing_and_counts_for_no_capacity(start_gateway, engine, second):
    draining = f'upstream "a-draining" {{\nbase_url = "{second.url}"\ndrain = true\n}}'
    gateway = await start_gateway(pool(capacity=8), model(engine.url, extra=draining))
    await asyncio.gather(*(gateway.chat().task for _ in range(4)))
    assert (len(engine.received), gateway.metric("llmflow_pool_capacity")) == (4, 4)


async def max_active(gateway):
    return (await gateway.admin("GET", "fairshare")).json()["data"][0]["servers"][0]["max_active"]


@pytest.mark.parametrize(
    ("props", "setting", "limit"),
    [
        ({"total_slots": 2}, "", 2),
        ({"total_slots": 2}, "max_active = 1", 1),
        # A server whose slots are unknown is held to its part of the pool's capacity.
        ({"total_slots": "2"}, "", 4),
        ({"total_slots": 2, "chat_template": "x" * (2 << 20)}, "", 4),
        ([], "", 4),
    ],
)
async def test_llamacpp_is_asked_for_its_slots_unless_the_file_says(
    start_gateway, engine, props, setting, limit
):
    engine.props = props
    gateway = await start_gateway(pool(), model(engine.url, engine="llamacpp", upstream=setting))
    assert await max_active(gateway) == limit


async def test_a_llamacpp_that_restarts_with_more_slots_gets_the_waiters(start_gateway, engine):
    engine.props, engine.reply = {"total_slots": 1}, never()
    gateway = await start_gateway(pool(), model(engine.url, engine="llamacpp"), NO_CHECKS)
    for _ in range(3):
        gateway.chat()
    await eventually(lambda: gateway.metric("llmflow_queue_depth") == 2)
    engine.props = {"total_slots": 3}
    await check(gateway, engine)
    await eventually(lambda: engine.running == 3)


async def test_upstreams_of_one_name_in_two_models_have_a_series_each(start_gateway, engine, second):
    gateway = await start_gateway(pool(), model(engine.url), model(second.url, name="other"))
    assert [gateway.metric("llmflow_upstream_healthy", base_url=each.url) for each in (engine, second)] == [
        1,
        1,
    ]


async def test_two_models_on_one_server_share_its_slots(start_gateway, engine):
    gateway = await start_gateway(
        pool(), model(engine.url, upstream="max_active = 1"), model(engine.url, name="other")
    )
    engine.reply = never()
    gateway.chat()
    gateway.chat(model="other")
    await eventually(lambda: gateway.metric("llmflow_queue_depth"))
    assert gateway.metric("llmflow_upstream_inflight") == 1
