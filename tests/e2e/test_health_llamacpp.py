"""The breaker against a real llama-server."""

import asyncio

import pytest

from proxy.engines import health
from proxy.engines.work_probes import Verdict
from tests.support.clock import eventually
from tests.support.configuration import model, pool

pytestmark = pytest.mark.long


async def test_a_server_that_is_full_of_long_plain_requests_shows_that_it_is_working(
    start_gateway, llama_server, monkeypatch
):
    verdicts, judge = [], health.ServerHealth._judge
    monkeypatch.setattr(health, "QUIET_SECONDS", 1)
    monkeypatch.setattr(
        health.ServerHealth, "_judge", lambda self, *found: (verdicts.append(found[0]), judge(self, *found))
    )
    settings = 'health {\ninterval = "200ms"\ntimeout = "20s"\nstall_timeout = "5s"\n}'
    gateway = await start_gateway(pool(capacity=2), model(llama_server, engine="llamacpp"), settings)
    running = [gateway.chat(max_tokens=900, ignore_eos=True) for _ in range(2)]
    await eventually(lambda: len(verdicts) >= 2)
    # Neither slot has come free, so no probe was answered: only /slots showed the work.
    assert not any(reply.task.done() for reply in running)
    assert (set(verdicts), gateway.metric("llmflow_upstream_healthy")) == ({Verdict.WORKING}, 1)
    await asyncio.gather(*(reply.disconnect() for reply in running))
