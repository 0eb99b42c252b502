import pytest

from tests.support.configuration import model, pool
from tests.support.engine import answer


async def test_a_plain_answer_names_the_model_that_was_asked_for(start_gateway, engine):
    gateway = await start_gateway(pool(), model(engine.url, extra='aliases = ["default"]'))
    reply = await gateway.chat(model="default")
    assert (reply.status, reply.json()["model"]) == (200, "default")
    assert engine.received[0].body["model"] == "smollm2"
    assert (await gateway.record()).id == reply.headers["x-request-id"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("cached", "cost"), [(900, 100_000 + 90_000 + 30_000), (None, 1_000_000 + 30_000)])
async def test_cached_tokens_are_charged_at_their_own_price(gateway, engine, stream, cached, cost):
    engine.reply = answer(prompt=1000, completion=3, cached=cached)
    await gateway.chat(stream=stream)
    record = await gateway.record()
    assert (record.prompt_tokens, record.cached_tokens, record.cost) == (1000, cached or 0, cost)
    assert (record.outcome, record.estimated) == ("completed", False)


@pytest.mark.parametrize("stream", [False, True])
async def test_the_record_is_in_the_spool_before_the_last_byte_leaves(gateway, tmp_path, stream):
    spooled = []
    reply = gateway.chat(stream=stream)
    reply.on_last_byte = lambda: spooled.extend(
        path.read_text() for path in (tmp_path / "data/spool").iterdir()
    )
    await reply
    assert reply.headers["x-request-id"] in "".join(spooled)


async def test_models_are_listed_and_found_by_a_name_with_a_slash(start_gateway, engine):
    gateway = await start_gateway(pool(), model(engine.url), model(engine.url, name="lab/tuned"))
    assert [entry["id"] for entry in (await gateway.get("/v1/models")).json()["data"]] == [
        "chat",
        "lab/tuned",
    ]
    assert (await gateway.get("/v1/models/lab/tuned")).json()["id"] == "lab/tuned"
    assert (await gateway.get("/v1/models/absent")).error["code"] == "model_not_found"


@pytest.mark.parametrize(
    "path", ["/v1/load_lora_adapter", "/v1/chat/completions/../../invocations", "/invocations"]
)
async def test_no_other_path_reaches_an_engine(gateway, engine, path):
    reply = await gateway.post(path, {"model": "chat"})
    assert (reply.status, engine.received) == (404, [])
    assert reply.error["message"]
    assert reply.headers["x-request-id"]


async def test_a_wrong_method_is_told_the_right_one(gateway):
    reply = await gateway.get("/v1/chat/completions")
    assert (reply.status, reply.headers["allow"]) == (405, "POST")


async def test_a_model_shows_its_context_length_and_aliases(start_gateway, engine):
    gateway = await start_gateway(
        pool(), model(engine.url, extra='aliases = ["default"]\ncontext_length = 512')
    )
    (entry,) = (await gateway.get("/v1/models")).json()["data"]
    assert (entry["context_length"], entry["max_model_len"], entry["aliases"]) == (512, 512, ["default"])
    assert (await gateway.get("/v1/models/default")).json() == entry | {"id": "default"}
