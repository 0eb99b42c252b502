import asyncio
import math
import time

from accounts.models import Team
from llmflow.core.db.queries import run_query
from proxy import runtime
from proxy.engines.breaker import Cause
from proxy.gateway import Gateway
from tests.llmflow.console.conftest import Visitor
from tests.support.clock import Clock, eventually
from tests.support.configuration import model, pool
from tests.support.slots import Slots


def warnings_of(visitor):
    return {warning.title: warning.detail for warning in visitor.get("").context["warnings"]}


def test_a_server_that_fails_requests_is_shown_until_one_works(world):
    (server,) = runtime.gateway().cluster.servers.values()
    operator = world.visit()
    server.breaker.open(Cause.FAILING, 0)
    server.breaker.try_after_cooldown(math.inf)
    assert "passes its health checks, and fails requests" in warnings_of(operator)["1 server down in main"]
    server.breaker.request_succeeded(was_trial=True)
    assert warnings_of(operator) == {}


def test_a_model_without_a_server_is_shown_to_those_who_may_use_it(world, configure, tmp_path, monkeypatch):
    config = configure(pool(), model("http://gpu.example"), model("http://other.example", name="coder"))
    monkeypatch.setattr(runtime, "running", Gateway(config, tmp_path / "other", time.monotonic))
    runtime.gateway().cluster.servers["http://other.example"].breaker.open(Cause.DOWN, 0)
    Team.objects.filter(name="chem").update(allowed_models=["chat"])
    assert warnings_of(world.visit("team_admin")) == {"1 model has no working server": "coder"}
    assert warnings_of(world.visit("other_team_admin")) == {}


async def test_the_gateways_own_503s_are_errors(gateway):
    for server in runtime.gateway().cluster.servers.values():
        server.draining = True
        server.on_change(server)
    assert [(await gateway.chat()).status for _ in range(6)] == [503] * 6
    assert {record.outcome for record in await gateway.records()} == {"failed"}
    page = await run_query(lambda: Visitor().get("usage").text)
    assert "100.00%" in page and "6 failed" in page


async def test_a_request_that_waited_for_its_own_callers_work_says_so(start_gateway, engine):
    engine.reply, clock = Slots(100), Clock()
    gateway = await start_gateway(pool(capacity=2), model(engine.url, upstream="max_active = 2"), clock=clock)
    calls = [gateway.chat(user=f"call-{number}") for number in range(5)]
    await eventually(lambda: engine.running == 2 and gateway.metric("llmflow_queue_depth") == 3)
    clock.advance(3)
    engine.reply.finish_all()
    await asyncio.gather(*calls)
    last = max(await gateway.records(), key=lambda record: record.queue_ms)
    page = await run_query(lambda: Visitor().get(f"requests/{last.id}").text)
    assert "It waited 3 s for a slot. Most slots were held by the same caller" in page
