"""Calls to a model of another kind, and to one that retires."""

from tests.support.configuration import model, pool

PAIR = {"query": "a", "documents": ["b"]}


async def test_a_call_to_the_wrong_kind_says_what_to_call_and_takes_nothing(start_gateway, engine):
    kinds = {"chat": "chat", "secret": "chat", "embed": "embedding"}
    models = [model(engine.url, name=name, extra=f'kind = "{kind}"') for name, kind in kinds.items()]
    gateway = await start_gateway(pool(), *models, model(engine.url, name="unknown"))
    await gateway.admin("PUT", "teams/chem/models", {"models": ["chat", "embed"]})
    key = await gateway.new_key("chem", rpm=1)
    refused = await gateway.chat(model="embed", key=key)
    assert (refused.status, refused.error["code"], engine.received) == (400, "unsupported_endpoint", [])
    assert refused.error["message"] == (
        '"embed" is an embedding model: call it at /v1/embeddings. For /v1/chat/completions, use "chat".'
    )
    assert (await gateway.record()).model == "embed"
    assert (await gateway.chat(key=key)).status == 200

    await gateway.post("/v1/embeddings", {"model": "chat", "input": "a"})
    await gateway.post("/v1/embeddings", {"model": "unknown", "input": "a"})
    await gateway.post("/v1/rerank", {"model": "embed", **PAIR})
    await gateway.post("/tokenize", {"model": "embed", "prompt": "a"})
    assert [call.path for call in engine.received[1:]] == ["/v1/embeddings", "/v1/rerank", "/tokenize"]


async def test_a_retirement_is_said_beforehand_and_is_a_clear_error_afterwards(start_gateway, engine):
    gateway = await start_gateway(
        pool(),
        model(engine.url, extra='retires_at = "2999-06-30T02:00:00+02:00"'),
        model(name="old", extra='retires_at = "2020-01-01"\nfallbacks = ["chat"]\naliases = ["older"]'),
    )
    for reply in (await gateway.chat(), await gateway.chat(stream=True)):
        assert reply.headers["sunset"] == "Sun, 30 Jun 2999 00:00:00 GMT"
        assert reply.headers["deprecation"] == "@32487696000"
    (listed,) = (await gateway.get("/v1/models")).json()["data"]
    assert (listed["id"], listed["retires_at"]) == ("chat", "2999-06-30T00:00:00Z")
    for reply in (await gateway.chat(model="older"), await gateway.get("/v1/models/old")):
        assert (reply.status, reply.error["code"]) == (410, "model_retired")
        assert reply.error["message"] == '"old" was retired on 2020-01-01 at 00:00 UTC. Use "chat" instead.'
    await gateway.admin("PUT", "teams/chem/models", {"models": ["chat"]})
    outsider = await gateway.new_key("chem")
    assert (await gateway.chat(model="old", key=outsider)).status == 404
