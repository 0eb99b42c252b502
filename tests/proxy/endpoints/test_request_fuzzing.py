"""Rewriting, on requests that have been damaged at random. FUZZ_CASES=100000 makes a long run."""

import json
import random

import pytest

from proxy.endpoints import ENDPOINTS
from proxy.endpoints.prompts import prompt_of
from proxy.endpoints.rewriting.grammar import grammar_and_patterns, read_demands
from proxy.endpoints.rewriting.llamacpp import fit_to_llamacpp
from proxy.errors import ApiError
from tests.proxy.endpoints.billing.requests import GENERATING, MESSAGES, POOLING, Requests
from tests.proxy.endpoints.samples import rewrite
from tests.proxy.endpoints.test_meter_fuzzing import CASES, damage_value

OPTIONS = [
    {},
    {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "f"}]}},
    {"tool_choice": {"type": "tool", "name": "f"}},
    {
        "text": {"format": {"type": "json_object"}},
        "logit_bias": [[1, False]],
        "chat_template_kwargs": {"a": 1},
    },
]


def send_to_llamacpp(path, body, as_chat):
    request, endpoint = rewrite(path, body), ENDPOINTS[path]
    request.as_chat = as_chat
    read_demands(*grammar_and_patterns(request.body))
    prompt_of(json.loads(request.body), request.work.repeats).guess()
    fitted = json.loads(endpoint.for_engine(request)[1])
    if request.work.is_beyond_llamacpp and not as_chat:
        fit_to_llamacpp(fitted, endpoint.name)


@pytest.mark.parametrize("path", [*GENERATING, *POOLING])
def test_a_damaged_request_is_rewritten_or_refused_and_never_crashes(path):
    chance, requests, served = random.Random(path), Requests(path), 0
    for _ in range(CASES):
        body = json.loads(json.dumps(requests.make(path) | chance.choice(OPTIONS)))
        for field in chance.sample(sorted(body), min(len(body), chance.randint(1, 2))):
            body[field] = damage_value(body[field], chance)
        try:
            send_to_llamacpp(path, body | {"model": "small"}, path == MESSAGES and chance.random() < 0.5)
            served += 1
        except ApiError as refusal:
            assert refusal.status == 400
    assert served
