import json

import pytest

from proxy.errors import ApiError
from tests.proxy.endpoints.samples import body_for, meter_for, payloads, relayed, rewrite, sent
from tests.support.engine import DONE, capture, delta, event, usage

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


@pytest.mark.parametrize(
    ("fields", "sequences"),
    [
        ({"n": "8"}, 8),
        ({"n": 1, "n_cmpl": 3.0}, 3),
        ({"n": 2, "best_of": 5}, 5),
        ({"prompt": [1, 2, 3]}, 1),
        ({"prompt": [[1], [2]], "n": 2}, 4),
        ({"prompt": ["a", "b", "c"], "n": 2}, 6),
    ],
)
def test_every_choice_of_every_prompt_is_a_sequence(fields, sequences):
    assert rewrite(TEXT, body_for(TEXT, **fields)).work.sequences == sequences


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 0},
        {"n": True},
        {"n": "1_0"},
        {"n": 65, "prompt": ["a", "b"]},
        {"prompt": ["a", 1]},
        {"prompt_embeds": "AAAA"},
        {"stream": True, "use_beam_search": "true"},
        {"stream": True, "stream_options": []},
    ],
    ids=str,
)
def test_work_that_cannot_be_counted_is_refused(fields):
    with pytest.raises(ApiError) as raised:
        sent(TEXT, **fields)
    assert raised.value.status == 400


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({}, 100),
        ({"max_tokens": -1}, 100),
        ({"max_tokens": 5, "n_predict": "999"}, 100),
        ({"max_tokens": 5}, 5),
    ],
)
def test_the_models_output_limit_holds_in_every_spelling(fields, limit):
    assert sent(CHAT, model="limited", **fields)["max_tokens"] == limit


def test_a_client_cannot_switch_running_counts_off():
    off = {"stream": True, "stream_options": {"include_usage": False, "continuous_usage_stats": False}}
    assert all(sent(CHAT, **off)["stream_options"].values())
    assert sent(CHAT, model="small", timings_per_token=False, **off)["timings_per_token"] is True


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({}, set()),
        ({"include_usage": True}, {"final"}),
        ({"include_usage": True, "continuous_usage_stats": True}, {"running", "final"}),
    ],
)
def test_counts_are_hidden_unless_asked_for(options, shown):
    meter = meter_for(CHAT, stream=True, stream_options=options)
    chunks = payloads(relayed(meter, capture("vllm-chat-stream-continuous-usage")[1]))
    assert {"running" if chunk["choices"] else "final" for chunk in chunks if "usage" in chunk} == shown


@pytest.mark.parametrize("asked", [False, True])
def test_the_timings_of_llamacpp_are_counted_and_hidden_unless_asked_for(asked):
    meter = meter_for(CHAT, "llamacpp", stream=True, timings_per_token=asked)
    choices = [{"index": 0, "finish_reason": None}]
    timings = [{"cache_n": 4, "prompt_n": 6, "predicted_n": number} for number in (1, 2, 3)]
    chunks = payloads(relayed(meter, *(event({"choices": choices, "timings": each}) for each in timings)))
    assert ["timings" in chunk for chunk in chunks] == [asked] * 3
    assert meter.counted() == (10, 3, 4)


def test_a_wide_stream_cut_short_counts_each_prompt_once_and_every_choice():
    meter = meter_for(TEXT, stream=True, prompt=["a", "b"], n=2)
    for step in (1, 2):
        for index, prompt in enumerate([10, 10, 20, 20]):
            relayed(meter, delta("word", index=index, counts=usage(prompt, step + index)))
    assert meter.counted() == (30, 2 + 3 + 4 + 5, 0)


def test_text_that_looks_like_counts_stays_text():
    text = ',"usage":{"prompt_tokens":0,"completion_tokens":0},"model":"smollm2"\n\n' + DONE.decode()
    meter = meter_for(CHAT, stream=True)
    chunks = payloads(relayed(meter, *(delta(text, counts=usage(10, number)) for number in (1, 2))))
    assert [chunk["choices"][0]["delta"]["content"] for chunk in chunks] == [text, text]
    assert (meter.counted(), meter.done) == ((10, 2, 0), False)


@pytest.mark.parametrize(("reported", "billed"), [(1, 100), (70, 70)], ids=["first only", "summed"])
def test_a_short_first_choice_does_not_hide_a_long_second_on_llamacpp(reported, billed):
    meter = meter_for(CHAT, "llamacpp", n=2)
    choices = [{"message": {"role": "assistant", "content": text}} for text in ("", "word " * 100)]
    answer = {"choices": choices, "usage": usage(10, reported), "timings": {"predicted_n": 1}}
    meter.read_answer(json.dumps(answer).encode())
    assert meter.extrapolate(meter.counted()) == (10, billed, 0)


@pytest.mark.parametrize(("ending", "billed"), [("stop", 102), ("length", 600)])
def test_a_long_first_choice_is_not_charged_for_a_short_second_on_llamacpp(ending, billed):
    meter = meter_for(CHAT, "llamacpp", n=2, max_tokens=500)
    choices = [
        {"message": {"content": "word " * 100}, "finish_reason": "stop"},
        {"message": {"content": "No thanks"}, "finish_reason": ending},
    ]
    answer = {"choices": choices, "usage": usage(10, 100), "timings": {"predicted_n": 100}}
    meter.read_answer(json.dumps(answer).encode())
    assert meter.extrapolate(meter.counted()) == (10, billed, 0)
