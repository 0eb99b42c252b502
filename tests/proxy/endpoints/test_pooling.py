import pytest

from proxy.errors import ApiError
from tests.proxy.endpoints.samples import body_for, plain, rewrite, sent
from tests.support.configuration import model, pool
from tests.support.engine import replay

TEXTS = ["text"] * 33


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/embeddings", {"input": TEXTS}),
        ("/v1/embeddings", {"messages": [[{"role": "user"}]] * 33}),
        ("/v1/rerank", {"query": "a", "documents": TEXTS}),
        ("/v1/score", {"queries": "a", "items": TEXTS}),
        ("/v1/score", {"text_1": TEXTS, "text_2": TEXTS}),
    ],
)
def test_every_32_inputs_take_a_slot(path, fields):
    assert rewrite(path, {"model": "chat", **fields}).work.sequences == 2


def test_no_form_is_asked_for_that_the_engine_would_not_count():
    assert "content" not in sent("/v1/embeddings", content=TEXTS)
    assert "texts" not in sent("/v1/rerank", texts=TEXTS)
    for path, fields in [
        ("/v1/embeddings", {"encoding_format": "bytes"}),
        ("/v1/score", {"queries": "a", "documents": TEXTS}),
    ]:
        with pytest.raises(ApiError):
            sent(path, **fields)


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/v1/score"])
async def test_scoring_is_billed_by_the_engines_count(gateway, engine, path):
    engine.reply = plain({"model": "smollm2", "results": [{"index": 0}], "usage": {"prompt_tokens": 12}})
    reply = await gateway.post(path, body_for(path))
    assert (reply.json()["model"], reply.json()["results"]) == ("chat", [{"index": 0}])
    record = await gateway.record()
    assert (record.prompt_tokens, record.cost, record.estimated) == (12, 12_000, False)


async def test_an_endpoint_that_the_engine_lacks_is_refused_by_name(start_gateway, engine):
    gateway = await start_gateway(pool(), model(engine.url, engine="llamacpp"))
    error = (await gateway.post("/v1/score", body_for("/v1/score"))).error
    assert (error["code"], "llamacpp" in error["message"], engine.received) == (
        "unsupported_endpoint",
        True,
        [],
    )


async def test_a_model_of_the_wrong_kind_is_a_clear_and_free_error(gateway, engine):
    engine.reply = replay("vllm-embeddings-on-chat-model")
    reply = await gateway.post("/v1/embeddings", {"model": "chat", "input": "a"})
    assert (reply.status, reply.error["code"], len(engine.received)) == (400, "unsupported_endpoint", 1)
    assert (await gateway.record()).cost == 0


@pytest.mark.parametrize("tokens", [[15339, 1917], [[15339, 1917]], ["hello", [1917]]])
async def test_token_ids_are_embedded_only_if_they_are_said_to_be_the_models_own(
    start_gateway, engine, tokens
):
    own = model(engine.url, name="own", extra="own_token_ids = true")
    gateway, asked = await start_gateway(pool(), model(engine.url), own), {"model": "chat", "input": tokens}
    refused = await gateway.post("/v1/embeddings", asked)
    assert (refused.status, "check_embedding_ctx_length=False" in refused.error["message"]) == (400, True)
    for said in ({"own_token_ids": True}, {"model": "own"}):
        assert (await gateway.post("/v1/embeddings", asked | said)).status == 200
    assert [set(sent.body) & {"input", "own_token_ids"} for sent in engine.received] == [{"input"}] * 2
