"""The official SDK, through `serve`, to a real llama-server."""

import contextlib

import httpx
import openai
import pytest

from tests.support.clock import eventually
from tests.support.configuration import ENGINE_KEY, model, pool

HELLO = [{"role": "user", "content": "Count from one to fifty."}]


def tokens(row):
    return int(row["prompt_tokens"]), int(row["completion_tokens"]), int(row["estimated_requests"])


@pytest.fixture
def served(serve, llama_server):
    return serve(pool(capacity=2), model(llama_server, engine="llamacpp"))


def client_for(served, name):
    created = served.admin("POST", "keys", {"team": "nlp", "name": name}).json()
    return created["id"], openai.OpenAI(base_url=f"{served.url}/v1", api_key=created["key"], max_retries=0)


def test_the_ledger_holds_exactly_what_the_engine_reported(served):
    expected = {}

    key, client = client_for(served, "plain")
    assert [listed.id for listed in client.models.list()] == ["chat"]
    answer = client.chat.completions.create(model="chat", messages=HELLO, max_tokens=6)
    assert answer.model == "chat"
    assert answer.choices[0].message.content
    expected[key] = (answer.usage.prompt_tokens, answer.usage.completion_tokens, 0)

    key, client = client_for(served, "streamed")
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *deltas, last = client.chat.completions.create(model="chat", messages=HELLO, max_tokens=6, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in deltas)
    assert not any(chunk.usage or "timings" in chunk.model_extra for chunk in deltas)
    expected[key] = (last.usage.prompt_tokens, last.usage.completion_tokens, 0)

    key, client = client_for(served, "text")
    text = client.completions.create(
        model="chat", prompt="The capital of France is", max_tokens=4, temperature=0
    )
    assert "Paris" in text.choices[0].text
    expected[key] = (text.usage.prompt_tokens, text.usage.completion_tokens, 0)

    key, client = client_for(served, "embeddings")
    vectors = client.embeddings.create(model="chat", input=["hello", "world"])
    assert [len(item.embedding) for item in vectors.data] == [576, 576]
    expected[key] = (vectors.usage.prompt_tokens, 0, 0)

    assert served.stop() == 0
    assert {row["key"]: tokens(row) for row in served.export("key")} == expected


async def test_a_request_is_found_by_the_id_in_its_answer(served):
    _, client = client_for(served, "mine")
    chat = {"model": "chat", "messages": HELLO, "max_tokens": 2}
    response = {"model": "chat", "input": "Hello", "max_output_tokens": 2}
    ids = [
        client.chat.completions.create(**chat).id,
        list(client.chat.completions.create(**chat, stream=True))[-1].id,
        client.responses.create(**response).id,
        list(client.responses.create(**response, stream=True))[-1].response.id,
    ]
    await eventually(lambda: len(served.admin("GET", "requests").json()["data"]) == len(ids))
    found = [served.admin("GET", f"requests/{id}").json() for id in ids]
    assert [(record["endpoint"], record["streamed"]) for record in found] == [
        (endpoint, streamed) for endpoint in ("chat", "responses") for streamed in (False, True)
    ]


def test_an_aborted_stream_is_billed_by_the_engines_running_count(served):
    _, client = client_for(served, "aborted")
    asked = {"timings_per_token": True, "ignore_eos": True}
    with client.chat.completions.create(
        model="chat", messages=HELLO, max_tokens=500, stream=True, extra_body=asked
    ) as stream:
        counts = (chunk.model_extra["timings"] for chunk in stream if "timings" in chunk.model_extra)
        seen = next(timings for timings in counts if timings["predicted_n"] >= 5)

    assert served.stop() == 0
    ((prompt, completion, estimated),) = map(tokens, served.export())
    assert (prompt, estimated) == (seen["prompt_n"] + seen["cache_n"], 0)
    # The engine may have sent a few more before the gateway saw the client leave.
    assert seen["predicted_n"] <= completion < 100


def engine_post(url, path, body):
    headers = {"authorization": f"Bearer {ENGINE_KEY}"}
    reply = httpx.post(url + path, json=body, headers=headers, trust_env=False, timeout=60)
    return reply.raise_for_status().json()


@pytest.mark.long
def test_a_client_that_hangs_up_pays_for_the_prompt_as_the_engine_counts_it(served, llama_server):
    text = "\n".join(["-" * 64] * 40)
    messages = [{"role": "user", "content": text}]
    bodies = {
        "/v1/messages": {"messages": messages},
        "/v1/chat/completions": {"messages": messages},
        "/v1/completions": {"prompt": text},
    }
    # Messages waits until the gateway has probed the server, which it cannot do once the slots are taken.
    key, client = client_for(served, "first")
    first = client.post(
        "/messages", body={"model": "chat", "messages": HELLO, "max_tokens": 1}, cast_to=object
    )
    expected = {key: (first["usage"]["input_tokens"], 0)}
    for path, body in bodies.items():
        usage = engine_post(llama_server, path, body | {"max_tokens": 1})["usage"]
        key, client = client_for(served, path.rpartition("/")[2])
        names = ("prompt_tokens", "input_tokens", "cache_read_input_tokens")
        expected[key] = (sum(usage.get(name, 0) for name in names), 1)
        # With both slots taken by others, the engine cannot answer before the client leaves.
        with slots_taken(llama_server), pytest.raises(openai.APITimeoutError):
            asked = body | {"model": "chat", "max_tokens": 9, "stream": True}
            client.post(path.removeprefix("/v1"), body=asked, cast_to=str, options={"timeout": 1})

    assert served.stop() == 0
    assert {row["key"]: tokens(row)[::2] for row in served.export("key")} == expected


@contextlib.contextmanager
def slots_taken(url):
    body = {"prompt": "Once", "max_tokens": 900, "ignore_eos": True, "stream": True}
    options = {"json": body, "headers": {"authorization": f"Bearer {ENGINE_KEY}"}}
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client, contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(client.stream("POST", "/v1/completions", **options))
        yield


def test_every_choice_of_a_stream_is_counted_and_its_prompt_once(served):
    _, client = client_for(served, "wide")
    options = {"stream": True, "stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
    chunks = client.chat.completions.create(model="chat", messages=HELLO, max_tokens=3, n=2, **options)
    (usage,) = [chunk.usage for chunk in chunks if chunk.usage]

    assert served.stop() == 0
    assert [tokens(row) for row in served.export()] == [(usage.prompt_tokens, 6, 0)]
    assert usage.completion_tokens == 6
    assert usage.prompt_tokens < 50


def test_a_plain_answer_that_counts_one_choice_is_billed_for_both_as_an_estimate(served):
    _, client = client_for(served, "wide")
    # With log-probabilities it stays plain, also once the probes would let it go as a stream.
    asked = {"max_tokens": 3, "n": 2, "logprobs": True, "extra_body": {"ignore_eos": True}}
    usage = client.chat.completions.create(model="chat", messages=HELLO, **asked).usage

    assert served.stop() == 0
    (row,) = served.export()
    assert tokens(row) == (usage.prompt_tokens, 6, 1)
    assert round(float(row["gpu_hours"]) * 10**9) == usage.prompt_tokens * 1000 + 6 * 10_000


def test_a_prompt_beyond_the_context_is_the_callers_error(served):
    _, client = client_for(served, "long")
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(
            model="chat", messages=[{"role": "user", "content": "word " * 3000}], stream=True
        )
    assert raised.value.code == "context_length_exceeded"
    assert raised.value.request_id
