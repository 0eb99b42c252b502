import asyncio

import pytest

from proxy.engines.resume_findings import FIRST_RETRY_SECONDS
from proxy.engines.resume_probes import PATHS, THOUGHT_TOKENS, Outcome
from tests.support.clock import Clock, eventually
from tests.support.configuration import model, pool
from tests.support.engine import error
from tests.support.simulated import until_probed, words

PLAIN = {"probe_answer": words(12)}
FAULTS = [
    ("vllm", {"fault": "ignores_ids"}, Outcome.FAILED, "began the answer again"),
    ("vllm", {"fault": "stays_in_thought"}, Outcome.FAILED, "rest of the answer for reasoning"),
    ("vllm", {"fault": "loses_text"}, Outcome.FAILED, "it sent no more text"),
    ("vllm", {"fault": "repeats"}, Outcome.FAILED, "in its thought, it repeated"),
    ("llamacpp", {"fault": "repeats", **PLAIN}, Outcome.FAILED, "in its answer, it repeated"),
    ("llamacpp", {"probe_answer": f"<think>{words(12)}"}, Outcome.INCONCLUSIVE, "no answer followed"),
    ("vllm", {"probe_answer": "?!" * 9}, Outcome.INCONCLUSIVE, "no safe place to cut"),
    ("vllm", {}, Outcome.PASSED, ""),
    ("llamacpp", {}, Outcome.PASSED, ""),
    ("llamacpp", PLAIN, Outcome.PASSED, ""),
]


async def start_on(start_gateway, *engines, extra="", **options):
    models = [model(e.url, name=f"m{number}", engine=e.kind) for number, e in enumerate(engines)]
    gateway = await start_gateway(pool(extra=extra), *models, **options)
    return gateway, [gateway.gateway.cluster.servers[engine.url] for engine in engines]


async def test_only_a_server_that_really_goes_on_can_resume(start_gateway, start_simulated):
    engines = [await start_simulated(kind, **settings) for kind, settings, _, _ in FAULTS]
    _, servers = await start_on(start_gateway, *engines)
    for server, engine, (*case, outcome, reason) in zip(servers, engines, FAULTS, strict=True):
        finding = await eventually(lambda server=server: server.resuming_of("smollm2", "chat"))
        assert finding.outcome is outcome and reason in finding.reason, (case, finding)
        assert server.can_resume("smollm2", "chat") is (outcome is Outcome.PASSED)
        assert not engine.received


async def test_a_server_that_is_down_is_not_probed_and_so_has_no_failure_to_wait_out(
    start_gateway, start_simulated
):
    gateway, (server,) = await start_on(start_gateway, engine := await start_simulated())
    await until_probed(gateway)
    await engine.kill()
    await server.check()
    await server.learn()
    await asyncio.sleep(0.1)
    assert server.resuming_of("smollm2", "chat") is None


async def test_servers_are_alike_by_engine_context_and_reasoning_and_stay_so_through_a_restart(
    start_gateway, start_simulated
):
    settings = [{}, {}, {"kind": "llamacpp"}, {"context": 4096}, PLAIN]
    engines = [await start_simulated(**each) for each in settings]
    gateway, servers = await start_on(start_gateway, *engines)
    await until_probed(gateway)
    first, *others = [server.resumes_like("smollm2", "chat") for server in servers]
    assert [other == first for other in others] == [True, False, False, False]

    engine, server = engines[0], servers[0]
    await engine.kill()
    await server.check()
    assert not server.can_resume("smollm2", "chat")
    assert await server.find_resume("smollm2", "chat") is None
    assert server.resumes_like("smollm2", "chat") == first
    await engine.start(engine.port)
    assert await server.find_resume("smollm2", "chat") is True
    assert server.resumes_like("smollm2", "chat") == first

    await engine.kill()
    await server.check()
    engine.fault = "ignores_ids"
    await engine.start(engine.port)
    assert await server.find_resume("smollm2", "chat") is False


async def test_a_long_thought_is_given_more_room_after_a_growing_wait(start_gateway, start_simulated):
    engine = await start_simulated(
        probe_answer=f"<think>{words(2 * THOUGHT_TOKENS)}</think>{words(12).upper()}"
    )
    _, (server,) = await start_on(start_gateway, engine, clock=(clock := Clock()))
    found = []
    for wait in [0, FIRST_RETRY_SECONDS, 2 * FIRST_RETRY_SECONDS - 1, 1]:
        clock.advance(wait)
        found.append(await server.find_resume("smollm2", "chat"))
    assert found == [None, None, None, True]


async def test_resuming_is_proved_though_the_probes_of_the_cache_fail(start_gateway, start_simulated):
    engine = await start_simulated()
    serve = engine.on_probe

    async def too_full_for_some(request):
        return await (error(503) if "cache_salt" in await request.json() else serve)(request)

    engine.on_probe = too_full_for_some
    gateway, (server,) = await start_on(start_gateway, engine)
    await until_probed(gateway)
    assert server.cache_of("smollm2", "chat") is None


@pytest.mark.parametrize("pauses", [True, False])
async def test_a_server_that_generates_nothing_or_pauses_nothing_is_left_alone(
    start_gateway, start_simulated, pauses
):
    engine, streams = await start_simulated(), []

    async def refuse(request):
        streams.extend([request.path] * bool((await request.json()).get("stream")))
        return await error(404)(request)

    engine.on_probe = refuse
    _, (server,) = await start_on(start_gateway, engine, extra=f"pause_streams = {str(pauses).lower()}")
    for _ in range(3):
        await server.check()
        await asyncio.wait([server._resume_survey])
    assert streams == [PATHS["chat"], PATHS["chat"], PATHS["completions"]] * pauses
    assert not server.can_resume("smollm2", "chat")
