import pytest

from tests.proxy.endpoints.samples import body_for
from tests.support.configuration import model, pool
from tests.support.engine import answer, error

CHAT = "/v1/chat/completions"
CONTEXT = "This model's maximum context length is 1000 tokens"
# As versions of vLLM word it, with the limit that each lets us work out.
REFUSALS = [
    (f"{CONTEXT}. However, you requested 1200 tokens (400 in the messages, 800 in the completion).", 600),
    (f"'max_tokens' is too large: 800. {CONTEXT} and your request has 400 input tokens.", 600),
    (
        f"{CONTEXT}. However, you requested 800 output tokens and your prompt contains at least 201 input",
        None,
    ),
    ("max_tokens=800 cannot be greater than max_model_len=700.", None),
]


@pytest.fixture
async def gateway(start_gateway, engine):
    return await start_gateway(
        pool(), model(engine.url, extra="context_length = 1000\nmax_output_tokens = 800")
    )


def older_vllm(field, message, prompt=400):
    async def reply(request):
        fits = prompt + (await request.json()).get(field, 1) <= 1000
        return await (answer() if fits else error(400, message))(request)

    return reply


@pytest.mark.parametrize(("message", "room"), REFUSALS)
@pytest.mark.parametrize(("path", "field"), [(CHAT, "max_tokens"), ("/v1/responses", "max_output_tokens")])
async def test_the_added_limit_gives_way_to_the_context(gateway, engine, path, field, message, room):
    engine.reply = older_vllm(field, message)
    assert (await gateway.post(path, body_for(path))).status == 200
    assert [sent.body.get(field) for sent in engine.received] == [800, room]
    assert (await gateway.record()).completion_tokens == 3


async def test_the_clients_own_limit_is_left_as_it_is(gateway, engine):
    engine.reply = older_vllm("max_tokens", REFUSALS[0][0])
    assert (await gateway.chat(max_tokens=700)).error["code"] == "context_length_exceeded"
    assert len(engine.received) == 1


@pytest.mark.parametrize(
    ("message", "tries"), [(REFUSALS[0][0].replace("400", "1400"), 1), (REFUSALS[2][0], 2)]
)
async def test_a_prompt_that_is_too_long_by_itself_is_still_refused(gateway, engine, message, tries):
    engine.reply = older_vllm("max_tokens", message, prompt=1400)
    assert (await gateway.chat(stream=True)).error["code"] == "context_length_exceeded"
    assert len(engine.received) == tries
