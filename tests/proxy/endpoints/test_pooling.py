import json
from dataclasses import replace

import pytest

from proxy.endpoints.prepared import ASSUMED_CONTEXT
from proxy.endpoints.prompts import prompt_of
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


QUERY = "word " * 1600


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/rerank", {"query": QUERY, "documents": TEXTS}),
        ("/v1/rerank", {"query": {"text": QUERY}, "documents": TEXTS}),
        ("/v1/rerank", {"query": "a", "documents": TEXTS, "instruction": QUERY}),
        ("/v1/score", {"text_1": [QUERY], "text_2": TEXTS}),
        ("/v1/score", {"data_1": TEXTS, "data_2": QUERY}),
        ("/v1/score", {"queries": TEXTS, "items": TEXTS, "chat_template_kwargs": {"instruction": QUERY}}),
        ("/v1/embeddings", {"messages": [[{"role": "user"}]] * 33, "chat_template_kwargs": {"a": QUERY}}),
    ],
)
def test_what_goes_into_every_pair_is_counted_for_each(path, fields):
    request = rewrite(path, {"model": "chat", **fields})
    assert request.most_prompt_tokens > 33 * len(QUERY)
    assert 33 * 2000 < request.expected_tokens < 33 * 2100
    assert 33 * 1600 <= prompt_of(json.loads(request.body), request.work.repeats).guess() < 33 * 1650


def test_a_querys_image_is_counted_for_each_pair():
    query = {"content": [{"image_url": "data:;base64," + "A" * 10_000}]}
    request = rewrite("/v1/rerank", {"model": "chat", "query": query, "documents": TEXTS})
    assert (request.media_items, request.text_bytes < 10_000) == (33, True)


@pytest.mark.parametrize(
    "fields", [{"padding": "max_length"}, {"query": "{document}" * 9}, {"chat_template": "{{ 'a' * 9999 }}"}]
)
def test_a_prompt_whose_length_the_request_does_not_show_is_taken_to_fill_the_context(fields):
    request = rewrite("/v1/rerank", {"model": "chat", "query": "a", "documents": TEXTS, **fields})
    assert request.most_prompt_tokens >= 33 * ASSUMED_CONTEXT


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/v1/rerank", {"top_n": -1}, "top_n"),
        ("/v1/rerank", {"top_n": 2**32 - 1}, "top_n"),
        ("/v1/rerank", {"query": "a" * 20_000, "documents": ["a"] * 4096}, "query"),
        ("/v1/score", {"data_1": ["a", "b"], "data_2": TEXTS}, "data_1"),
    ],
)
def test_pairs_that_would_fail_or_swamp_an_engine_are_refused(path, fields, param):
    with pytest.raises(ApiError) as raised:
        sent(path, **fields)
    assert (raised.value.status, raised.value.param) == (400, param)


def test_the_top_none_means_all_on_either_engine():
    assert ("top_n" in sent("/v1/rerank", top_n=0), sent("/v1/rerank", top_n="2")["top_n"]) == (False, 2)


async def test_a_conversation_is_one_input_to_embed(gateway, engine):
    conversation = [{"role": "user", "content": "x"}] * 33
    assert (await gateway.post("/v1/embeddings", {"model": "chat", "input": conversation})).status == 200
    assert (engine.received[0].body["input"], (await gateway.record()).sequences) == (conversation, 1)


def test_each_half_of_a_pair_may_be_as_long_as_the_context():
    request = rewrite("/v1/score", {"model": "chat", "text_1": [QUERY] * 3, "text_2": [QUERY] * 3})
    request.model = replace(request.model, context_length=1000)
    assert request.most_prompt_tokens == 6000
