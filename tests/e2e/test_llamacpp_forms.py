"""Forms that llama-server ignores or fails on when it is sent them as they are."""

import json

import openai
import pytest

from tests.support.configuration import model, pool

HI = {"role": "user", "content": "Hi"}


@pytest.mark.long
def test_a_schema_for_responses_is_obeyed_and_nulls_do_no_harm(serve, llama_server):
    served = serve(pool(capacity=2), model(llama_server, engine="llamacpp"))
    key = served.admin("POST", "keys", {"team": "nlp", "name": "forms"}).json()["key"]
    client = openai.OpenAI(base_url=f"{served.url}/v1", api_key=key, max_retries=0)

    history = [HI, {"type": "reasoning", "summary": []}, {"role": "assistant", "content": "Hello"}, HI]
    wanted = {"format": {"type": "json_schema", "name": "answer", "schema": {"enum": ["xyzzy"]}}}
    asked = {"input": history, "text": wanted, "tools": None, "max_output_tokens": 20, "temperature": 0}
    assert json.loads(client.responses.create(model="chat", **asked).output_text) == "xyzzy"

    dumped = {"role": "assistant", "content": "Hello", "name": None, "tool_calls": None}
    assert client.chat.completions.create(model="chat", messages=[HI, dumped, HI], max_tokens=1).choices
