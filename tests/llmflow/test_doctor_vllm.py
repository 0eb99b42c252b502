import asyncio
import contextlib

import pytest
from aiohttp import web

from llmflow.core.config.schema import Limits
from llmflow.doctor import vllm
from llmflow.doctor.engines import check_engines
from llmflow.doctor.findings import Verdict
from proxy.engines.client import EngineClient
from tests.support.configuration import model, pool
from tests.support.engine import answer, delta, error, stream


@pytest.mark.parametrize(
    ("version", "verdict"),
    [
        ("0.9.2", Verdict.FAILED),
        ("0.27.1+cu130", Verdict.FAILED),
        ("0.28.0rc1", None),
        ("0.35.1.dev12+gabc", None),
        ("1.0.0", None),
        ("0.1.dev9000+gabc", Verdict.UNCHECKED),
        (None, Verdict.UNCHECKED),
    ],
)
def test_a_vllm_below_the_minimum_version_fails(version, verdict):
    assert [found for found, _ in vllm.check_version(version)] == ([verdict] if verdict else [])


class Queueing:
    """Runs four sequences at once. A later request overtakes the others, or waits for the last of them."""

    def __init__(self, heeds_priorities):
        self._heeds = heeds_priorities
        self._has_come, self._may_answer, self._is_answered = (asyncio.Event() for _ in range(3))

    async def __call__(self, request):
        if not (size := (await request.json()).get("n")):
            self._has_come.set()
            await self._may_answer.wait()
            asyncio.get_running_loop().call_later(0.05, self._is_answered.set)
            return web.json_response({})
        response = await stream(*(delta("a", index=index) for index in range(4)))(request)
        await response.write(delta("", finish="length"))
        await self._has_come.wait()
        for index in range(4, size):
            await response.write(delta("a", index=index))
            if index == (7 if self._heeds else size - 1):
                self._may_answer.set()
                await self._is_answered.wait()
        return response


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        (lambda: Queueing(heeds_priorities=True), Verdict.OK),
        (lambda: Queueing(heeds_priorities=False), Verdict.WARNING),
        (answer, Verdict.UNCHECKED),
        (lambda: error(404), Verdict.UNCHECKED),
    ],
    ids=["priority", "fcfs", "no queue", "no completions"],
)
async def test_the_scheduling_policy_is_found_by_overtaking(engine, reply, verdict):
    engine.on_probe = reply()
    with contextlib.closing(EngineClient(engine.url, Limits())) as client:
        assert (await vllm.check_priorities(client, None, "smollm2"))[0] is verdict


async def test_sglang_is_named_and_its_order_of_priorities_is_warned_of(configure, engine):
    engine.pose_as("sglang")
    engine.on_probe = answer()
    config = configure(pool(), model(engine.url))
    report = "\n".join(await asyncio.to_thread(lambda: list(map(str, check_engines(config)))))
    assert "it is SGLang" in report
    assert "warning    chat on gpu1: It is SGLang, not vllm. Its priorities run the other way" in report
    assert "warning    chat on gpu1: nothing shows that it keeps cache scopes apart" in report
