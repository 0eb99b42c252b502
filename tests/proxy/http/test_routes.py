"""Base URLs as people type them, and the one that each model has."""

import anthropic.types
import pytest
from aiohttp import web

from proxy.http import routes
from proxy.http.routes import Route
from tests.support.configuration import model, pool
from tests.support.gateway import CHAT

COMPLETIONS = "/v1/chat/completions"
ANTHROPIC = {"anthropic-version": "2023-06-01"}


@pytest.mark.parametrize("path", routes.PATHS)
@pytest.mark.parametrize("base", ["", "/", "/v1", "/v1/", "//v1", "/v1/v1", "/v1//v1", "/openai/v1"])
@pytest.mark.parametrize("end", ["", "/"])
def test_a_route_is_found_under_every_spelling_of_the_base_url(path, base, end):
    assert routes.find(base + path.removeprefix("/v1") + end) == Route(path)


@pytest.mark.parametrize(
    ("path", "route"),
    [
        ("/models/lab/tuned/tokenize", Route("/tokenize", "lab/tuned")),
        ("/models/chat/chat/completions", Route(COMPLETIONS, "chat")),
        ("/models/chat/completions", Route("/v1/completions", "chat")),
        ("/models//srv/models/a/v1/completions", Route("/v1/completions", "/srv/models/a/v1")),
        ("/openai/deployments/chat/chat/completions", Route(COMPLETIONS, "chat")),
        ("/models/chat", Route("/v1/models", "chat", is_entry=True)),
        ("/models/chat/v1/models/chat", Route("/v1/models", "chat", is_entry=True)),
        ("/v1/models/lab/rerank", Route("/v1/models", "lab/rerank", is_entry=True)),
        ("/console/models", None),
        ("/admin/teams/v1/models", None),
        ("/metrics", None),
        ("/", None),
        ("/" * 600 + "models", None),
    ],
)
def test_a_path_may_name_a_model_and_other_routes_are_left_alone(path, route):
    assert routes.find(path) == route


async def test_any_spelling_reaches_the_engine_as_the_engine_spells_it(gateway, engine):
    paths = ["/chat/completions", "/v1/v1/chat/completions/", "/models/chat//v1/v1/chat/completions"]
    assert [(await gateway.post(path, CHAT)).status for path in paths] == [200] * 3
    assert [received.path for received in engine.received] == [COMPLETIONS] * 3
    assert [record.completion_tokens for record in await gateway.records()] == [3] * 3
    assert (await gateway.get("/models")).json() == (await gateway.get("/v1/models")).json()


async def test_a_refusal_is_in_the_format_of_the_api_that_the_path_means(gateway):
    for reply in (
        await gateway.post("/v1/v1/messages", CHAT, key="wrong"),
        await gateway.post("/models/chat/v1/messages", CHAT, key="wrong"),
        await gateway.get("/v1/models", key="wrong", headers=ANTHROPIC),
    ):
        assert (reply.json()["type"], reply.error["type"]) == ("error", "authentication_error")


async def test_a_base_url_that_holds_an_endpoint_is_told_what_it_should_be(gateway):
    reply = await gateway.post(f"{COMPLETIONS}/chat/completions", CHAT)
    assert reply.status == 404
    assert "base URL is the gateway's address and /v1" in reply.error["message"]


async def test_anthropics_clients_get_the_fields_of_its_list_too(gateway):
    listing = (await gateway.get("/v1/models", headers=ANTHROPIC)).json()
    (entry,) = listing["data"]
    assert (listing["has_more"], listing["first_id"], listing["last_id"]) == (False, "chat", "chat")
    assert (entry["type"], entry["display_name"], entry["object"]) == ("model", "chat", "model")
    assert anthropic.types.ModelInfo.construct(**entry).created_at.timestamp() == entry["created"]
    assert (await gateway.get("/v1/models/chat", headers=ANTHROPIC)).json() == entry


@pytest.fixture
async def several(start_gateway, engine):
    return await start_gateway(
        pool(),
        model(engine.url, extra='aliases = ["default"]'),
        model(engine.url, name="lab/v1"),
        model(engine.url, name="lab"),
    )


def answering(body, status=200):
    async def reply(request):
        return web.json_response(body, status=status)

    return reply


async def test_a_models_base_url_stands_in_for_the_model_field(several, engine):
    engine.reply = answering({"tokens": [1], "prompt": "a"})
    assert (await several.post("/models/default/tokenize", {"prompt": "a"})).json()["tokens"] == [1]
    assert (await several.post("/models/lab/v1/detokenize", {"tokens": [1], "model": None})).status == 200
    assert (await several.post("/models/chat/v1/tokenize", {"prompt": "a", "model": "default"})).status == 200
    assert [record.model for record in await several.records()] == ["chat", "lab/v1", "chat"]
    assert [entry["id"] for entry in (await several.get("/models/default/v1/models")).json()["data"]] == [
        "default"
    ]


async def test_a_models_base_url_serves_no_other_model(several, engine):
    reply = await several.post("/models/lab/chat/completions", CHAT)
    assert (reply.status, reply.error["param"], engine.received) == (400, "model", [])


async def test_a_models_base_url_keeps_a_keys_rights_and_limits(several, engine):
    engine.tokenizer_info = answering({"eos_token": "</s>"})
    limited = await several.new_key(rpm=1)
    statuses = [(await several.get("/models/chat/tokenizer_info", key=key)).status for key in [limited] * 2]
    assert statuses == [200, 429]
    assert (await several.get("/models/chat/tokenizer_info", key="wrong")).status == 401
    assert (await several.admin("PUT", "teams/nlp/models", {"models": ["lab"]})).status == 200
    for reply in (
        await several.get("/models/chat/tokenizer_info"),
        await several.post("/models/chat/tokenize", {"prompt": "a"}),
        await several.post("/models/chat/tokenize", {"prompt": "a", "model": "lab"}),
        await several.get("/models/chat/v1/models"),
    ):
        assert (reply.status, reply.error["code"]) == (404, "model_not_found")


async def test_tokenizer_info_is_free_and_shows_nothing_of_the_server(gateway, engine):
    shown = {"eos_token": "</s>", "bos_token": None, "chat_template": "{{ messages }}"}
    engine.tokenizer_info = answering(shown | {"name_or_path": "/srv/models/a", "vocab_file": "/srv/v"})
    assert (await gateway.get("/models/chat/tokenizer_info")).json() == shown
    record = await gateway.record()
    assert (record.endpoint, record.outcome, record.cost) == ("tokenizer_info", "completed", 0)


async def test_llama_cpps_properties_stand_in_for_tokenizer_info(start_gateway, engine):
    engine.props = {"eos_token": "</s>", "model_path": "/srv/a.gguf", "media_marker": "<m>"}
    gateway = await start_gateway(pool(), model(engine.url, engine="llamacpp"))
    assert (await gateway.get("/models/chat/tokenizer_info")).json() == {"eos_token": "</s>"}


async def test_a_vllm_without_tokenizer_info_stays_in_service(gateway):
    for _ in range(4):
        assert (await gateway.get("/models/chat/tokenizer_info")).error["code"] == "unsupported_endpoint"
    assert (await gateway.chat()).status == 200


async def test_tokenizer_info_without_a_model_says_where_to_ask(gateway):
    reply = await gateway.get("/tokenizer_info")
    assert (reply.status, "/models/NAME/tokenizer_info" in reply.error["message"]) == (400, True)


@pytest.mark.long
async def test_a_real_llama_server_gives_lm_eval_what_it_asks_for(start_gateway, llama_server):
    gateway = await start_gateway(pool(), model(llama_server, engine="llamacpp"))
    info = (await gateway.get("/models/chat/tokenizer_info")).json()
    assert (set(info), info["eos_token"]) == ({"bos_token", "eos_token", "chat_template"}, "<|im_end|>")
    asked = {"prompt": "The capital of France is", "add_special_tokens": False}
    tokens = (await gateway.post("/models/chat/tokenize", asked)).json()["tokens"]
    text = (await gateway.post("/models/chat/detokenize", {"tokens": tokens})).json()["prompt"]
    generation = {"model": None, "prompt": [tokens], "max_tokens": 1, "temperature": 0}
    answer = (await gateway.post("/models/chat/v1/completions", generation)).json()
    assert (text, answer["choices"][0]["text"]) == (asked["prompt"], " Paris")
