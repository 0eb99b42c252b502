import pytest

from proxy.endpoints import tokens
from proxy.endpoints.prepared import ASSUMED_CONTEXT
from proxy.endpoints.rewriting import bounds
from proxy.errors import ApiError
from tests.proxy.endpoints.samples import body_for, rewrite, sent
from tests.support.configuration import model, pool

GENERATING = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
LONG = "x" * 129
HUGE = {"description": "x" * bounds.MAX_SCHEMA_BYTES}
# For each field, a value at its bound, and then some that are past it.
VALUES = {
    **dict.fromkeys(
        ["logprobs", "top_logprobs", "prompt_logprobs", "n_probs"], (20, 21, -1, "49152", 49152.0, 20.5)
    ),
    **dict.fromkeys(
        ["stop", "stop_sequences", "dry_sequence_breakers"],
        (["x" * 128] * 64, LONG, [LONG], ["x"] * 65, [[LONG]], {"a": LONG}),
    ),
    **dict.fromkeys(["bad_words", "preserved_tokens"], (["x"] * 128, ["x"] * 129, [LONG])),
    **dict.fromkeys(
        ["reasoning_budget_start_tag", "reasoning_budget_end_tag", "reasoning_budget_end_tags"],
        ("</think>", LONG, ["x"] * 17),
    ),
    **dict.fromkeys(["stop_token_ids", "logprob_token_ids"], ([1] * 256, [1] * 257, 1)),
    "allowed_token_ids": ([1] * 1000, [1] * 262_145),
    "reasoning_budget_message": ("x" * 4096, "x" * 4097),
    "samplers": (["dry"] * 16, ["dry"] * 17, "d" * 17),
    "logit_bias": (
        dict.fromkeys(map(str, range(1024)), 1),
        dict.fromkeys(map(str, range(1025)), 1),
        [[1, 1]] * 1025,
        {LONG: 1},
        [[LONG, 1]],
    ),
    "repetition_detection": ({"max_pattern_size": 256}, {"max_pattern_size": "257"}, {"min_count": 10**6}),
    "grammar_triggers": ([], [{"type": 2, "value": "(a*)*b"}]),
    **dict.fromkeys(
        [
            "tools", "response_format", "text", "output_config", "grammar", "json_schema",
            "structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar",
            "structural_tag",
        ],
        ({"description": "x"}, HUGE),
    ),
}  # fmt: skip
WINDOWS = ["repeat_last_n", "dry_penalty_last_n"]


def test_every_bound_is_tested():
    assert {*VALUES, *WINDOWS} == set(bounds.BOUNDS)


@pytest.mark.parametrize("field", VALUES)
def test_a_field_passes_at_its_bound_and_is_refused_by_name_past_it(field):
    allowed, *refused = VALUES[field]
    for path in GENERATING[:1] if HUGE in refused or field == "allowed_token_ids" else GENERATING:
        assert sent(path, **{field: allowed})[field] == allowed
        for value in refused:
            with pytest.raises(ApiError) as raised:
                sent(path, **{field: value})
            assert raised.value.status == 400
            assert field in raised.value.message or field == "repetition_detection"


@pytest.mark.parametrize("path", GENERATING)
@pytest.mark.parametrize("field", WINDOWS)
def test_a_window_is_no_longer_than_the_context(path, field):
    given = [-1, 0, 64, 50_000_000, "50000000", 5e7]
    assert [sent(path, **{field: value})[field] for value in given] == [-1, 0, 64, *[ASSUMED_CONTEXT] * 3]


async def test_the_model_sets_its_own_bounds(start_gateway, engine):
    gateway = await start_gateway(pool(), model(engine.url, extra="context_length = 512\nmax_logprobs = 100"))
    assert (await gateway.chat(logprobs=True, top_logprobs=100, repeat_last_n=10**6)).status == 200
    assert (await gateway.chat(logprobs=True, top_logprobs=101)).status == 400
    (received,) = engine.received
    assert (received.body["logprobs"], received.body["repeat_last_n"]) == (True, 512)


def test_the_tokenizer_cannot_be_reached_through_the_template():
    options = {"enable_thinking": False, "tokenize": True, "padding": "max_length", "max_length": 10**9}
    assert sent(GENERATING[0], chat_template_kwargs=options)["chat_template_kwargs"] == {
        "enable_thinking": False
    }


def test_a_text_to_tokenize_is_bounded():
    with pytest.raises(ApiError) as raised:
        sent("/tokenize", messages=None, prompt="x" * (tokens.MAX_CHARACTERS + 1))
    assert "Send less" in raised.value.message


@pytest.mark.parametrize(
    ("fields", "hides"),
    [({"stop": "a"}, True), ({"logit_bias": {"1": 100}}, True), ({"stop": [], "tools": [{}]}, False)],
)
def test_a_request_that_could_keep_its_stream_silent_is_marked(fields, hides):
    assert rewrite(GENERATING[0], body_for(GENERATING[0], **fields)).work.may_hide_output is hides
