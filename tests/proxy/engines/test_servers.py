"""What the gateway learns about a server, and what follows from it."""

import pytest

from tests.proxy.endpoints.samples import body_for
from tests.support.configuration import model, pool
from tests.support.engine import PrefixCache, error, replay

CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"


@pytest.fixture
def start(start_gateway, engine):
    def with_no_engine_named(extra=""):
        unnamed = model(engine.url, engine=None, extra=extra)
        return start_gateway(pool(), unnamed, 'health { interval = "1h" }')

    return with_no_engine_named


async def path_for_messages(gateway, engine):
    assert (await gateway.post(MESSAGES, body_for(MESSAGES))).status == 200
    return engine.received[-1].path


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
    await gateway.gateway.cluster.servers[engine.url].wait_for_probes()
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
    engine.on_probe = error(500, "input (513 tokens) is too large to process")
    await check(gateway, engine)
    assert (await gateway.post("/v1/embeddings", body)).status == 200


async def test_the_servers_own_word_on_its_engine_beats_the_files(start_gateway, engine, caplog):
    engine.pose_as("llamacpp")
    engine.props, engine.reply = {"total_slots": 2}, replay("llamacpp-chat-stream-continuous-usage")
    gateway = await start_gateway(pool(), model(engine.url, engine="vllm"))
    assert b"timings" not in (await gateway.chat(stream=True)).body.split(b"\n\n")[1]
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
