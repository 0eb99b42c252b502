import json

import pytest

from proxy.endpoints.tokens import Tokenize
from proxy.errors import ApiError
from tests.proxy.endpoints.samples import body_for, plain, rewrite, sent
from tests.support.clock import eventually
from tests.support.engine import never

FREE = ["/tokenize", "/detokenize", "/v1/messages/count_tokens"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"model": "chat", "content": "a"}, {"prompt": "a", "add_special_tokens": False}),
        ({"model": "chat", "content": "a", "add_special": True}, {"prompt": "a", "add_special_tokens": True}),
        ({"model": "small", "prompt": "a"}, {"content": "a", "add_special": True}),
        (
            {"model": "small", "prompt": "a", "add_special_tokens": False},
            {"content": "a", "add_special": False},
        ),
    ],
)
def test_either_engines_spelling_reaches_the_other(fields, expected):
    assert json.loads(Tokenize().for_engine(rewrite("/tokenize", fields))[1]) == {
        "model": "smollm2",
        **expected,
    }


def test_llamacpp_is_not_left_to_find_no_tokens_in_a_conversation():
    with pytest.raises(ApiError) as raised:
        sent("/tokenize", model="small")
    assert raised.value.param == "messages"


async def test_a_call_that_runs_no_model_costs_nothing_even_if_abandoned(gateway, engine):
    key = await gateway.new_key(tpm=10)
    engine.reply = plain({"input_tokens": 500, "tokens": [1, 2]})
    for path in FREE:
        reply = await gateway.post(path, body_for(path), key=key)
        assert (reply.status, reply.headers["x-ratelimit-remaining-tokens"]) == (200, "10")
    engine.reply = never()
    reply = gateway.post("/tokenize", body_for("/tokenize"), key=key)
    await eventually(lambda: engine.running)
    await reply.disconnect()
    assert [record.cost for record in await gateway.records()] == [0] * 4
