"""Responses and Messages from the official SDKs, through `serve`, to a real llama-server."""

import json

import anthropic
import openai
import pytest

from tests.e2e.clients import GENERATIONS, QUESTION, Clients, check_ledger, responses, tokenizer
from tests.support.configuration import ENGINE_KEY, model, pool
from tests.support.processes import wait_until
from tests.support.real import engine_server
from tests.support.serve import serving

pytestmark = pytest.mark.long

SCHEMA = {
    "type": "object",
    "properties": {"model": {"enum": ["smollm2"]}},
    "required": ["model"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def isolated(tmp_path_factory, llama_server):
    with serving(tmp_path_factory.mktemp("serve"), pool(), model(llama_server, engine="llamacpp")) as served:
        yield Clients(served)


def test_the_ledger_equals_the_engines_counts_cached_tokens_included(serve, llama_server):
    served = serve('cache_isolation = "none"', pool(), model(llama_server, engine="llamacpp"))
    # The gateway's probes, of which this is the last, would otherwise replace what the slots have cached.
    wait_until(lambda: "resumes completions" in served.log.read_text(), served.process, served.log, 300)
    *generated, _ = check_ledger(served, [responses, *GENERATIONS, tokenizer])
    assert all(0 < cached < prompt for prompt, _, cached in generated[1:])


def test_with_isolation_no_answer_tells_of_a_cached_prefix(isolated):
    assert [call(isolated)[2] for call in GENERATIONS] == [0] * 4


def test_structured_output_arrives_as_the_engine_wrote_it(isolated, llama_server):
    direct = openai.OpenAI(base_url=f"{llama_server}/v1", api_key=ENGINE_KEY)
    # llama.cpp takes a schema for Responses only in the spelling of chat completions.
    shape = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
    asked = {"model": "chat", "input": "Hi", "temperature": 0, "max_output_tokens": 30, "extra_body": shape}
    *_, last = isolated.openai.responses.create(stream=True, **asked)
    assert last.response.output_text == direct.responses.create(**asked).output_text
    assert json.loads(last.response.output_text) == {"model": "smollm2"}


def test_each_sdk_raises_its_own_errors(isolated):
    with pytest.raises(openai.BadRequestError, match="stores no responses"):
        isolated.openai.responses.create(model="chat", input="Hi", previous_response_id="resp_1")
    with pytest.raises(anthropic.NotFoundError) as raised:
        isolated.anthropic.messages.create(model="absent", messages=QUESTION, max_tokens=1)
    assert (raised.value.body["error"]["type"], bool(raised.value.request_id)) == ("not_found_error", True)
    with pytest.raises(anthropic.BadRequestError, match="exceeds the available context"):
        long = [{"role": "user", "content": "word " * 3000}]
        isolated.anthropic.messages.create(model="chat", messages=long, max_tokens=1, stream=True)


def test_output_that_the_engine_cannot_parse_does_not_arrive_unbilled_in_an_error(isolated):
    # This token is the first byte of a character, so the output is not UTF-8.
    failed = isolated.post(
        "/v1/chat/completions", model="chat", messages=QUESTION, max_tokens=4, logit_bias=[[175, 100]]
    )
    assert (failed.status_code, failed.json()["error"]["code"]) == (502, "upstream_broken_answer")
    assert failed.text.isascii()


def test_a_model_that_cannot_rerank_says_so(isolated):
    refused = isolated.post("/v2/rerank", model="chat", query="a", documents=["b"])
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "unsupported_endpoint")


@pytest.mark.usefixtures("llama_server")
def test_reranking_is_billed_by_the_engines_count(serve, tmp_path):
    def rerank(clients):
        answer = clients.post("/v2/rerank", model="chat", query="France", documents=["Paris", "Rome"]).json()
        assert (answer["model"], len(answer["results"])) == ("chat", 2)
        return answer["usage"]["prompt_tokens"], 0, 0

    with engine_server("llama-server", tmp_path / "llama.log", "--reranking") as url:
        check_ledger(serve(pool(), model(url, engine="llamacpp")), [rerank])
