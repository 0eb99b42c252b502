"""What the gateway learns about a server, and what follows from it."""

import asyncio

import pytest

from proxy.endpoints.rewriting import adapt
from tests.proxy.endpoints.samples import body_for
from tests.support.configuration import model, pool
from tests.support.engine import (
    DONE,
    PrefixCache,
    answer,
    delta,
    error,
    event,
    hang_up,
    never,
    replay,
    stream,
    usage,
)

CHAT, MESSAGES, EMBEDDINGS = "/v1/chat/completions", "/v1/messages", "/v1/embeddings"
HELLO = {"model": "chat", "input": "Hello"}
# How llama.cpp refuses a long input where it reuses nothing, and under --pooling last.
KEEPS_APART = error(500, "input (513 tokens) is too large to process")
REUSES = error(400, "request (513 tokens) exceeds the available context size")
RARE_CHECKS = 'health { interval = "1h" }'


@pytest.fixture
def start(start_gateway, engine):
    def with_no_engine_named(extra=""):
        unnamed = model(engine.url, engine=None, extra=extra)
        return start_gateway(pool(), unnamed, RARE_CHECKS)

    return with_no_engine_named


async def path_for_messages(gateway, engine):
    assert (await gateway.post(MESSAGES, body_for(MESSAGES))).status == 200
    return engine.received[-1].path


async def billed_for_two_choices(gateway, engine):
    """llama.cpp sends a usage for each choice, where vLLM sends one for all."""
    first, second = (event({"choices": [], "usage": usage(10, tokens)}) for tokens in (3, 4))
    engine.reply = stream(delta("a", finish="stop"), first, delta("b", finish="stop", index=1), second, DONE)
    await gateway.chat(stream=True, n=2)
    record = await gateway.record()
    return record.prompt_tokens, record.completion_tokens


async def check(gateway, engine):
    await gateway.gateway.cluster.servers[engine.url].check()


@pytest.mark.parametrize(
    ("poses_as", "on_probe", "path"),
    [
        ("vllm", PrefixCache(), MESSAGES),
        ("vllm", PrefixCache(ignores_salt=[MESSAGES]), CHAT),
        ("vllm", replay("vllm-messages"), CHAT),
        ("llamacpp", PrefixCache(), CHAT),
        ("other", PrefixCache(), CHAT),
    ],
    ids=["vllm", "old vllm", "vllm whose counts prove nothing", "llamacpp", "unknown"],
)
async def test_messages_goes_as_chat_unless_the_server_is_proved_to_isolate_it(
    start, engine, poses_as, on_probe, path
):
    engine.pose_as(poses_as)
    engine.on_probe = on_probe
    assert await path_for_messages(await start(), engine) == path


async def test_a_server_is_probed_again_after_an_outage(start, engine):
    engine.pose_as("vllm")
    engine.on_probe = PrefixCache()
    gateway = await start()
    assert await path_for_messages(gateway, engine) == MESSAGES
    engine.health_status, engine.on_probe = 503, PrefixCache(ignores_salt=[MESSAGES])
    await check(gateway, engine)
    assert await path_for_messages(gateway, engine) == CHAT


async def test_an_endpoint_that_ignores_the_salt_is_refused_unless_the_cache_is_meant_to_be_shared(
    start, engine
):
    engine.pose_as("vllm")
    engine.on_probe = PrefixCache(ignores_salt=["/v1/completions"])
    gateway = await start()
    await gateway.gateway.cluster.servers[engine.url].find_cache("smollm2", "completions")
    refused = await gateway.post("/v1/completions", body_for("/v1/completions"))
    assert (refused.status, refused.error["code"], engine.received) == (400, "unsupported_endpoint", [])
    assert (await gateway.chat()).status == 200
    gateway = await start("shared_cache = true")
    assert (await gateway.post("/v1/completions", body_for("/v1/completions"))).status == 200
    assert "cache_salt" not in engine.received[-1].body


async def test_embeddings_on_llamacpp_wait_until_a_probe_has_succeeded(start, engine):
    engine.pose_as("llamacpp")
    engine.on_probe = error(503)
    gateway, body = await start(), {"model": "chat", "input": "Hello"}
    assert ((await gateway.post("/v1/embeddings", body)).status, engine.received) == (503, [])
    engine.on_probe = KEEPS_APART
    await check(gateway, engine)
    assert (await gateway.post("/v1/embeddings", body)).status == 200


async def test_the_servers_own_word_on_its_engine_beats_the_files(start_gateway, engine, caplog):
    engine.pose_as("llamacpp")
    engine.props = {"total_slots": 2}
    gateway = await start_gateway(pool(), model(engine.url, engine="vllm"))
    assert await billed_for_two_choices(gateway, engine) == (10, 7)
    assert "has no /v1/score" in (await gateway.post("/v1/score", body_for("/v1/score"))).error["message"]
    assert "is llamacpp, not vllm" in caplog.text


async def test_a_context_that_the_file_leaves_out_follows_the_server(start, engine):
    async def context(gateway):
        return (await gateway.get("/v1/models/chat")).json()["context_length"]

    engine.pose_as("vllm", context=512)
    gateway = await start()
    assert await context(gateway) == 512
    engine.pose_as("vllm", context=2048)
    await check(gateway, engine)
    assert await context(gateway) == 2048
    assert await context(await start("context_length = 100")) == 100


@pytest.mark.parametrize(
    ("poses_as", "path"), [("llamacpp", MESSAGES), ("llamacpp", EMBEDDINGS), ("vllm", EMBEDDINGS)]
)
async def test_a_request_waits_for_no_probe_that_it_does_not_need(start, engine, poses_as, path):
    engine.pose_as(poses_as)
    engine.on_probe = lambda request: (KEEPS_APART if request.path == EMBEDDINGS else never())(request)
    gateway = await start()
    async with asyncio.timeout(4):
        assert (await gateway.post(path, body_for(path))).status == 200


async def test_messages_goes_as_chat_while_a_busy_vllm_keeps_its_probe_waiting(start, engine, monkeypatch):
    monkeypatch.setattr(adapt, "PATIENCE_SECONDS", 0)
    engine.pose_as("vllm")
    engine.on_probe = never()
    assert await path_for_messages(await start(), engine) == CHAT


async def test_a_request_moves_on_from_a_server_that_cannot_be_probed(start_gateway, start_engine):
    engines = [await start_engine(), await start_engine()]
    for engine, on_probe in zip(engines, (error(503), KEEPS_APART), strict=True):
        engine.pose_as("llamacpp")
        engine.on_probe = on_probe
    gateway = await start_gateway(pool(), model(*(engine.url for engine in engines), engine=None))
    assert [(await gateway.post(EMBEDDINGS, HELLO)).status for _ in range(2)] == [200, 200]
    assert engines[0].received == []


async def test_each_model_of_a_router_is_probed_and_only_when_it_is_used(start_gateway, engine):
    probed = set()

    async def by_model(request):
        probed.add(name := (await request.json())["model"])
        return await (KEEPS_APART if name == "smollm2" else REUSES)(request)

    engine.models = [{"id": name, "owned_by": "llamacpp"} for name in ("smollm2", "last")]
    engine.on_probe = by_model
    other = model(engine.url, name="other", engine=None).replace("smollm2", "last")
    gateway = await start_gateway(pool(), model(engine.url, engine=None), other)
    assert (await gateway.post(EMBEDDINGS, HELLO | {"model": "other"})).status == 400
    assert probed == {"last"}
    assert (await gateway.post(EMBEDDINGS, HELLO)).status == 200


async def test_a_llamacpp_that_lists_no_model_is_probed_too(start, engine):
    engine.props, engine.on_probe = {"total_slots": 2}, REUSES
    assert ((await (await start()).post(EMBEDDINGS, HELLO)).status, engine.received) == (400, [])


async def test_a_server_that_will_not_say_what_it_is_gets_no_embeddings(start_gateway, engine):
    engine.on_listing = never()
    gateway = await start_gateway(pool(), model(engine.url, engine=None), 'health { timeout = "50ms" }')
    assert ((await gateway.post(EMBEDDINGS, HELLO)).status, engine.received) == (503, [])


async def test_a_server_that_drops_a_connection_is_asked_again_what_it_is(start, engine):
    async def restart(request):
        engine.props, engine.on_probe, engine.reply = {"media_marker": "new"}, REUSES, answer()
        return await hang_up()(request)

    engine.pose_as("llamacpp")
    engine.on_probe, engine.reply = KEEPS_APART, restart
    assert ((await (await start()).post(EMBEDDINGS, HELLO)).status, len(engine.received)) == (400, 1)


async def test_a_server_that_came_up_since_the_last_check_is_metered_as_what_it_is(start, engine):
    engine.on_listing = error(503)
    gateway = await start()
    await check(gateway, engine)
    engine.on_listing = None
    engine.pose_as("llamacpp")
    assert await billed_for_two_choices(gateway, engine) == (10, 7)


async def test_a_reload_calls_off_the_probes_of_a_server_that_it_removes(start, engine, configure):
    began, ended = asyncio.Event(), asyncio.Event()

    async def stall(request):
        began.set()
        try:
            await never()(request)
        finally:
            ended.set()

    engine.pose_as("vllm")
    engine.on_probe = stall
    gateway = await start()
    async with asyncio.timeout(20):
        await began.wait()
        await gateway.gateway.reload(configure(pool(), RARE_CHECKS))
        await ended.wait()
