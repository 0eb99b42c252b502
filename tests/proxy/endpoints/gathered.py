"""Asks a real engine the same things through keys with and without a `tpm`, and compares the answers."""

import httpx

from tests.support.configuration import model, pool
from tests.support.serve import serving

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
# They differ between any two answers. Only that they are there is compared.
VARYING = {"id", "call_id", "created", "created_at", "completed_at", "timings"}
PLACE = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "parameters": PLACE}


def say(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def steady(node):
    if isinstance(node, dict):
        return {field: bool(value) if field in VARYING else steady(value) for field, value in node.items()}
    return list(map(steady, node)) if isinstance(node, list) else node


def answers_both_ways(folder, url, engine, cases):
    """For each path and body: the plain answer, and the gathered one."""
    # With a context longer than a step, a request with no length is open-ended.
    chat = model(url, engine=engine, extra="context_length = 8192")
    with (
        serving(folder, pool(capacity=8), chat) as served,
        httpx.Client(base_url=served.url, timeout=120, trust_env=False) as client,
    ):

        def ask(key, path, body):
            body = {"model": "chat", "seed": 1, "temperature": 0, **body}
            reply = client.post(path, json=body, headers={"authorization": f"Bearer {key}"})
            assert reply.status_code == 200, (body, reply.text)
            return steady(reply.json())

        keys = [
            served.admin("POST", "keys", {"team": "nlp", **fields}).json()["key"]
            for fields in ({"name": "plain"}, {"name": "gathered", "tpm": 10**6})
        ]
        return [tuple(ask(key, path, body) for key in keys) for path, body in cases]
