import json

import pytest
from aiohttp import web

from llmflow.core.db.queries import run_query
from proxy.batches import batches
from proxy.batches.models import Batch, LineResult
from tests.support.batches import CHAT_PATH, requests, submit
from tests.support.clock import eventually
from tests.support.configuration import model
from tests.support.engine import answer, error, usage
from tests.support.files import line, uploaded

LINE_COST = 10 * 1000 + 3 * 10_000


async def test_a_batch_gives_each_line_its_answer_or_its_error_and_sums_them(gateway, engine):
    async def reply(request):
        return await (error(400, "No.") if "seed" in await request.json() else answer(cached=4))(request)

    engine.reply = reply
    content = b"\n".join([line("a", stream=True), line("b", seed=1), b"", line("c"), line("d", n=10**6)])
    batch = await submit(gateway, content, metadata={"run": "7"})
    assert (batch.created["status"], batch.created["metadata"]) == ("validating", {"run": "7"})
    assert batch.created["expires_at"] - batch.created["created_at"] == 24 * 3600

    ended = await batch.ended()
    assert (ended["status"], ended["model"], ended["errors"]) == ("completed", "chat", None)
    assert ended["request_counts"] == {"total": 4, "completed": 2, "failed": 2}
    assert ended["usage"] == {
        "input_tokens": 20,
        "input_tokens_details": {"cached_tokens": 8},
        "output_tokens": 6,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": 26,
    }
    assert ended["created_at"] <= ended["in_progress_at"] <= ended["finalizing_at"] <= ended["completed_at"]
    output, errors = await batch.lines("output"), await batch.lines("error")
    assert [
        (each["custom_id"], each["response"]["status_code"], each["error"]) for each in output + errors
    ] == [
        ("a", 200, None),
        ("c", 200, None),
        ("b", 400, None),
        ("d", 400, None),
    ]
    assert output[0]["response"]["body"]["choices"][0]["message"]["content"] == "Hello"
    assert errors[0]["response"]["body"]["error"]["message"] == "No."
    assert {record.id for record in await gateway.records()} == {
        each["response"]["request_id"] for each in output + errors
    }
    assert gateway.metric("llmflow_batch_lines_total", team="nlp", result="failed") == 2
    await eventually(lambda: not gateway.gateway.batches.runs)
    assert not await run_query(LineResult.objects.exists)


async def test_an_indented_answer_stays_on_one_line_and_its_reasoning_is_counted(gateway, engine):
    counts = usage() | {"completion_tokens_details": {"reasoning_tokens": 2}}
    choices = [{"message": {"content": 'a\n"reasoning_tokens": 99'}}]

    async def indented(request):
        body = json.dumps({"usage": counts, "model": "chat", "choices": choices}, indent=2)
        return web.Response(text=body, content_type="application/json")

    engine.reply = indented
    batch = await submit(gateway, requests(2))
    assert [each["response"]["body"]["choices"] for each in await batch.lines("output")] == [choices] * 2
    assert (await batch.now())["usage"]["output_tokens_details"] == {"reasoning_tokens": 4}


async def test_a_bad_file_fails_its_batch_before_anything_runs(gateway, engine):
    ended = await (await submit(gateway, requests(3) + b"\n" + line("1"))).ended()
    assert [(each["code"], each["line"]) for each in ended["errors"]["data"]] == [("duplicate_custom_id", 4)]
    assert (ended["status"], ended["output_file_id"], engine.received) == ("failed", None, [])


async def test_a_request_that_cannot_make_a_batch_names_its_field(gateway):
    sound = {"input_file_id": await uploaded(gateway, requests(1)), "endpoint": CHAT_PATH}
    for field, value in [
        ("input_file_id", None),
        ("endpoint", "/v1/rerank"),
        ("endpoint", ["a"]),
        ("completion_window", "48h"),
        ("metadata", {"a": 1}),
        ("metadata", {"a" * 65: ""}),
        ("metadata", {str(number): "" for number in range(17)}),
        ("output_expires_after", {"anchor": "created_at", "seconds": 5}),
    ]:
        reply = await gateway.post("/v1/batches", sound | {field: value})
        assert (reply.status, reply.error["param"]) == (400, field)
    assert (await gateway.post("/v1/batches", sound | {"input_file_id": "file-0"})).status == 404
    assert (await gateway.get("/v1/batches")).json()["data"] == []


async def test_only_its_owner_sees_or_cancels_a_batch(gateway, valve):
    first, second = [await submit(gateway, requests(1)) for _ in range(2)]
    listed = (await gateway.get("/v1/batches?limit=1")).json()
    assert (listed["last_id"], listed["has_more"]) == (second.id, True)
    assert (await gateway.get(f"/v1/batches?after={second.id}")).json()["first_id"] == first.id

    other = await gateway.new_key()
    assert (await gateway.get("/v1/batches", key=other)).json()["data"] == []
    assert (await gateway.get(f"/v1/batches/{first.id}", key=other)).status == 404
    assert (await gateway.post(f"/v1/batches/{first.id}/cancel", b"", key=other)).status == 404


async def test_open_batches_are_bounded_for_a_sender_and_a_team(gateway, valve, monkeypatch):
    monkeypatch.setattr(batches, "MAX_OPEN_PER_PERSON", 1)
    monkeypatch.setattr(batches, "MAX_OPEN_PER_TEAM", 2)

    async def refusal(key=None):
        fields = {"input_file_id": await uploaded(gateway, requests(1), key=key), "endpoint": CHAT_PATH}
        reply = await gateway.post("/v1/batches", fields, key=key)
        assert (reply.status, reply.error["code"]) == (429, "too_many_batches")
        return reply.error["message"]

    first = await submit(gateway, requests(1))
    assert "You may have 1" in await refusal()
    await submit(gateway, requests(1), key=await gateway.new_key())
    assert "Your team may have 2" in await refusal(await gateway.new_key())
    valve.let()
    await first.ended()
    await submit(gateway, requests(1))


@pytest.mark.parametrize(("factor", "cost"), [("", LINE_COST), ("batch_factor = 0.25", LINE_COST // 4)])
async def test_the_batch_class_has_its_own_price_and_the_same_fair_share_usage(start, engine, factor, cost):
    gateway = await start(chat=model(engine.url).replace("cost {", f"cost {{\n{factor}"))
    await (await submit(gateway, requests(1))).ended()
    await gateway.chat(service_tier="flex")
    await gateway.chat()
    line_record, flex, interactive = await gateway.records()
    assert [line_record.cost, flex.cost, interactive.cost] == [cost, cost, LINE_COST]
    assert line_record.priority == flex.priority > interactive.priority
    assert (await run_query(Batch.objects.get)).cost == cost
    assert gateway.gateway.dispatcher.pools["main"].snapshot().orgs["north"].usage == pytest.approx(
        3 * LINE_COST, rel=0.01
    )
