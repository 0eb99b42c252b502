"""GET /admin/servers, and an admin's drain."""

import asyncio
import time
from datetime import datetime

import pytest

from accounts.models import AuditEntry
from accounts.services import tokens
from llmflow.core.db.queries import run_query
from proxy.engines.failures import Fault
from proxy.engines.last_error import OF_REQUESTS
from tests.llmflow.console.conftest import Visitor
from tests.support.accounts import OPERATOR, make_cast
from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.engine import after, answer, error
from tests.support.joining import POOL, put


@pytest.fixture
async def gateway(start_gateway, engine):
    served = [model(engine.url, name=name, upstream="max_active = 4") for name in ("chat", "lab/coder")]
    return await start_gateway("retries = 0", pool(), *served)


async def only_server(gateway):
    (server,) = (await gateway.admin("GET", "servers")).json()["data"]
    return server


async def test_a_server_has_its_load_and_the_cache_hits_of_all_its_models(gateway, engine):
    for name, cached in (("chat", 64), ("lab/coder", 0)):
        engine.reply = answer(prompt=80, cached=cached)
        await gateway.chat(model=name)
    await gateway.records()
    engine.reply = after(asyncio.Event())
    gateway.chat()
    await eventually(lambda: engine.running)
    server = await only_server(gateway)
    assert (server["name"], server["models"]) == ("chat/gpu1", ["chat", "lab/coder"])
    assert (server["state"], server["inflight"], server["max_active"]) == ("in_service", 1, 4)
    assert (server["prompt_tokens"], server["cached_tokens"]) == (160, 64)
    assert (server["lease"], server["last_error"], server["problems"]) == (None, None, [])


@pytest.mark.parametrize(
    ("status", "fault"), [(500, Fault.ERROR), (503, Fault.UNAVAILABLE), (429, Fault.BUSY)]
)
async def test_the_last_error_never_has_the_engines_words(gateway, engine, status, fault):
    engine.reply = error(status, "Cannot go on with: swordfish")
    await gateway.chat()
    server = await only_server(gateway)
    assert server["last_error"]["message"] == OF_REQUESTS[fault] and "swordfish" not in str(server)


def test_every_fault_has_words():
    assert OF_REQUESTS.keys() == set(Fault)


async def test_a_clients_mistake_is_not_the_servers_error(gateway, engine):
    engine.reply = error(400, "Unknown role.")
    assert (await gateway.chat()).status == 400
    assert (await only_server(gateway))["last_error"] is None


async def test_a_server_that_is_down_says_why_and_keeps_its_last_error_once_it_is_back(gateway, engine):
    checked, engine.health_status = gateway.gateway.cluster.servers[engine.url], 500
    for _ in range(gateway.gateway.config.health.failure_threshold):
        await checked.check()
    server = await only_server(gateway)
    assert (server["state"], server["problems"]) == (
        "down",
        ["It cannot be reached, or fails its health checks."],
    )
    engine.health_status = 200
    await checked.check()
    server = await only_server(gateway)
    assert (server["state"], server["problems"]) == ("in_service", [])
    assert server["last_error"]["message"] == "It answered its health check with status 500."


async def test_an_engine_that_is_not_what_was_configured_is_a_problem(gateway, engine):
    engine.pose_as("sglang")
    await gateway.gateway.cluster.servers[engine.url].learn()
    assert "It is SGLang, not vllm." in " ".join((await only_server(gateway))["problems"])


async def test_addresses_are_for_roles_on_the_gateway_and_servers_for_those_on_organisations(gateway, engine):
    cast, seen = await run_query(make_cast), {}
    for who in ("proxy_viewer", "org_admin", "team_admin", "member"):
        _, token = await run_query(tokens.create_token, OPERATOR, getattr(cast, who))
        reply = await gateway.get("/admin/servers", key=token)
        seen[who] = len(reply.json()["data"]), engine.url.encode() in reply.body
    assert seen == {
        "proxy_viewer": (1, True),
        "org_admin": (1, False),
        "team_admin": (0, False),
        "member": (0, False),
    }


async def test_a_drain_lets_running_work_end_takes_no_more_and_can_be_lifted(gateway, engine):
    engine.reply = after(gate := asyncio.Event())
    running = gateway.chat()
    await eventually(lambda: engine.running)
    assert (await gateway.admin("POST", "servers/lab/coder/gpu1/drain")).status == 204
    server = await only_server(gateway)
    assert (server["state"], server["drained_by"]) == ("draining", "admin")
    assert (await gateway.chat()).error["code"] == "no_healthy_upstream"
    gate.set()
    assert (await running).status == 200
    assert (await only_server(gateway))["state"] == "drained"
    assert (await gateway.admin("POST", "servers/chat/gpu1/undrain")).status == 204
    assert (await gateway.chat()).status == 200
    actions = (
        AuditEntry.objects.filter(target="chat/gpu1").order_by("number").values_list("action", flat=True)
    )
    assert await run_query(list, actions) == ["server.drained", "server.undrained"]
    assert (await gateway.admin("POST", "servers/chat/gpu9/drain")).status == 404


async def test_a_joined_server_has_its_lease_and_is_starting_until_it_lists_its_model(
    start_gateway, joinable, engine
):
    gateway, ends_at = await start_gateway(POOL, joinable()), int(time.time()) + 3600
    joined = (await put(gateway, "job-1", engine.url, lease="10m", ends_at=ends_at)).json()
    server = await only_server(gateway)
    assert (server["name"], server["state"], server["capacity"]) == ("chat/job-1", "starting", 0)
    assert "lists no model yet" in server["problems"][0]
    lease = server["lease"]
    assert lease["seconds"] == 600 and datetime.fromisoformat(lease["ends_at"]).timestamp() == ends_at
    assert datetime.fromisoformat(lease["expires_at"]) == datetime.fromisoformat(joined["expires_at"])

    engine.models = [{"id": "smollm2"}]
    await gateway.gateway.cluster.servers[engine.url].check()
    cookie = (await run_query(Visitor)).cookie
    page = (await gateway.get("/console/servers?q=JOB-1", headers={"cookie": cookie})).body.decode()
    assert "In service" in page and " s left" in page and "Adds 4 to its pool" in page
