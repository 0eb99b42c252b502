"""GET /admin/running and DELETE /admin/running/{id}, on one process."""

import asyncio
import time

import pytest

from accounts import change_rates
from accounts.models import AuditEntry
from accounts.services import people, roles, tokens
from budgets.ledger.store import store
from llmflow.core.db.queries import run_query
from tests.proxy.pipeline.test_pauses import start_scene  # noqa: F401 - a fixture.
from tests.support.accounts import OPERATOR, PEOPLE, api_client, make_cast, make_key
from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.engine import answer, delta, never, stream, usage
from tests.support.open_requests import hold_open, idle_gateway  # noqa: F401 - a fixture.
from tests.support.usage import record

SECRET_PROMPT = [{"role": "user", "content": "The launch code is swordfish."}]


@pytest.fixture
async def gateway(start_gateway, engine):
    """One slot, on an engine that sends two tokens and then waits."""
    engine.reply = stream(delta("one "), delta("two ", counts=usage(10, 2)), asyncio.Event())
    return await start_gateway(pool(capacity=1), model(engine.url, upstream="max_active = 1"))


async def listing(gateway, query=""):
    reply = await gateway.admin("GET", f"running{query}")
    assert reply.status == 200, reply.body
    return reply.json()


async def one_running_and_some_waiting(gateway, waiting=2):
    running = gateway.chat(stream=True, messages=SECRET_PROMPT)
    await running.until(b"two ")
    others = [gateway.chat() for _ in range(waiting)]
    await eventually(lambda: gateway.metric("llmflow_queue_depth") == waiting)
    return running, others


async def test_open_requests_are_listed_with_what_they_have_used_and_without_their_text(gateway):
    running, _ = await one_running_and_some_waiting(gateway)
    seen = await listing(gateway)
    first, *waiting = seen["data"]
    assert (first["id"], first["state"]) == (running.headers["x-request-id"], "running")
    assert (first["org"], first["team"], first["user"], first["model"]) == ("north", "nlp", None, "chat")
    assert (first["prompt_tokens"], first["completion_tokens"], first["gpu_hours"]) == (10, 2, 0.00003)
    assert [(each["state"], each["gpu_hours"]) for each in waiting] == [("waiting", 0)] * 2
    assert seen["counts"] == {"running": 1, "paused": 0, "waiting": 2} and seen["missing_replicas"] == 0
    assert "swordfish" not in str(seen) and "one " not in str(seen)

    narrowed = await listing(gateway, "?state=waiting&limit=1")
    assert [each["id"] for each in narrowed["data"]] == [waiting[0]["id"]]
    assert narrowed["counts"] == seen["counts"]


async def test_a_batch_request_is_listed_at_the_price_that_it_then_pays(start_gateway, engine):
    engine.reply = stream(delta("one ", counts=usage(10, 1)), asyncio.Event())
    priced = model(engine.url).replace("cost {", "cost {\nbatch_factor = 0.5")
    gateway = await start_gateway(pool(), priced)
    await (reply := gateway.chat(stream=True, service_tier="flex")).until(b"one ")
    (seen,) = (await listing(gateway))["data"]
    assert (seen["batch"], seen["gpu_hours"]) == (True, 0.00001)
    await gateway.admin("DELETE", f"running/{seen['id']}")
    await reply
    assert (await gateway.record()).cost == 10_000


async def test_a_cancelled_stream_frees_its_slot_is_billed_and_is_audited(gateway, engine):
    running, (waiting,) = await one_running_and_some_waiting(gateway, 1)
    engine.reply, request_id = answer(), running.headers["x-request-id"]
    assert (await gateway.admin("DELETE", f"running/{request_id}")).status == 204
    assert (await running).error["code"] == "request_cancelled"
    assert (await waiting).status == 200
    await eventually(lambda: engine.cancelled == 1)
    (billed,) = [each for each in await gateway.records() if each.id == request_id]
    assert (billed.outcome, billed.error_code, billed.cost) == ("partial", "request_cancelled", 30_000)
    entry = await run_query(lambda: AuditEntry.objects.get(action="request.cancelled"))
    assert (entry.actor, entry.target, entry.team) == ("master key", request_id, "nlp")
    assert (await gateway.admin("DELETE", f"running/{request_id}")).status == 404


async def test_a_cancelled_waiter_is_told_not_to_retry_and_pays_nothing(gateway, engine):
    running, (waiting,) = await one_running_and_some_waiting(gateway, 1)
    (seen,) = (await listing(gateway, "?state=waiting"))["data"]
    await gateway.admin("DELETE", f"running/{seen['id']}")
    await waiting
    assert (waiting.status, waiting.error["code"]) == (400, "request_cancelled")
    assert waiting.headers["x-should-retry"] == "false"
    assert (await gateway.record()).cost == 0
    assert len(engine.received) == 1 and not running.task.done()


async def test_cancelling_a_plain_request_does_not_make_an_engine_work_for_nothing(gateway, engine):
    engine.reply = never()
    reply = gateway.chat()
    await eventually(lambda: engine.running)
    (seen,) = (await listing(gateway))["data"]
    await gateway.admin("DELETE", f"running/{seen['id']}")
    assert (await reply).status == 400
    billed = await gateway.record()
    assert billed.outcome == "aborted" and billed.prompt_tokens and billed.cost


async def test_a_paused_stream_is_listed_as_such_and_pays_for_what_it_got(start_scene):  # noqa: F811
    scene = await start_scene("vllm")
    paused = await scene.borrow(tokens=3, stream=True)
    await scene.reclaim()
    (seen,) = (await listing(scene.gateway, "?state=paused"))["data"]
    assert (seen["team"], seen["completion_tokens"]) == ("chem", 3)
    await scene.gateway.admin("DELETE", f"running/{seen['id']}")
    assert (await paused).error["code"] == "request_cancelled"
    assert (await scene.record_of(paused)).completion_tokens == 3
    assert scene.queue.snapshot().waiting == 0


async def test_the_heaviest_users_count_the_last_minutes_and_what_still_runs(gateway):
    member = (await run_query(make_cast)).member
    gateway.key = await gateway.new_key(owner=member)
    his = {"user_id": member.pk, "key": "key-earlier", "prompt_tokens": 5}
    past = [
        record(cost=20_000, **his),
        record(cost=10**9, finished_at=time.time() - 3600, **his),
        record(outcome="refused", status=429, **his),
        record(cost=40_000, org="south", team="chem", key="key-chem"),
    ]
    await run_query(store, past)
    assert [user["team"] for user in (await listing(gateway))["heaviest"]] == ["chem", "nlp"]
    await one_running_and_some_waiting(gateway)
    seen = await listing(gateway)
    assert seen["heaviest"][0] == {
        **{"org": "north", "team": "nlp", "user": "member", "keys": [seen["data"][0]["key"], "key-earlier"]},
        **{"ended": 1, "running": 1, "paused": 0, "waiting": 2, "slots": 1},
        **{"tokens": 17, "gpu_hours": 0.00005},
    }


@pytest.fixture
def ask_as(cast, idle_gateway):  # noqa: F811
    """With an open request and a record each for a member, their colleague and two teams' own keys."""
    colleague = people.create_user(OPERATOR, "colleague")
    roles.grant_role(OPERATOR, colleague, "member", cast.nlp)
    cast.keys = {
        "member": make_key(owner=cast.member)[0],
        "colleague": make_key(owner=colleague)[0],
        "vision": make_key("vision")[0],
        "chem": make_key("chem")[0],
    }
    for name, key in cast.keys.items():
        hold_open(name, key)
        store([record(org=key.team.org.name, team=key.team.name, key=key.id, user_id=key.owner_id or 0)])
    return lambda who: api_client(tokens.create_token(OPERATOR, getattr(cast, who))[1])


def test_each_role_sees_the_requests_and_users_whose_records_it_may_read(ask_as):
    nlp = {"member", "colleague"}
    expected = {"proxy": nlp | {"vision", "chem"}, "org": nlp | {"vision"}, "team": nlp, "other": {"chem"}}
    for who in PEOPLE:
        own = {"member": {"member"}, "other_member": set()}.get(who, expected.get(who.split("_")[0]))
        seen = ask_as(who).get("/admin/running").json()
        assert {each["id"] for each in seen["data"]} == own, who
        assert {user["user"] or user["team"] for user in seen["heaviest"]} == own, who
        assert seen["counts"]["waiting"] == len(own), who


def test_filters_narrow_what_a_role_sees_and_never_widen_it(ask_as, cast):
    admin = ask_as("org_admin")
    for query, expected in {
        "user=COLLEAGUE": {"colleague"},
        "user=nobody": set(),
        "team=Vision&model=CHAT": {"vision"},
        "model=other": set(),
        f"key={cast.keys['member'].id}": {"member"},
        "org=south": set(),
        "team=chem": set(),
    }.items():
        seen = admin.get(f"/admin/running?{query}").json()
        assert {each["id"] for each in seen["data"]} == expected, query
        assert len(seen["heaviest"]) == len(expected), query
    for query in ("limit=0", "limit=201", "state=done"):
        assert admin.get(f"/admin/running?{query}").json()["error"]["param"] == query.partition("=")[0]


def test_a_refused_cancel_stops_nothing(ask_as, cast):
    stops = hold_open("theirs", cast.keys["colleague"])
    for who in ("member", "team_viewer", "proxy_viewer", "other_team_admin"):
        assert ask_as(who).delete("/admin/running/theirs").status_code == 403
    assert not stops
    assert ask_as("team_admin").delete("/admin/running/theirs").status_code == 204
    assert [error.code for error in stops] == ["request_cancelled"]


def test_a_member_cannot_fill_the_audit_log_with_cancels_and_can_still_suspend(ask_as, cast, monkeypatch):
    monkeypatch.setattr(change_rates, "limit", change_rates.ChangeLimit(lambda: 0))
    monkeypatch.setattr(change_rates, "MEMBER_RATE", change_rates.Rate(2, 1))
    member = ask_as("member")
    assert [member.delete("/admin/running/member").status_code for _ in range(3)] == [204, 204, 429]
    assert member.post(f"/admin/keys/{cast.keys['member'].id}/suspend").status_code == 200
