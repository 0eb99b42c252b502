"""The shortcut must leave no trace: the client, the bill and a pause get what the long way gives them."""

import itertools
import random
from unittest import mock

import orjson
import pytest

from proxy.endpoints import shortcut, splice
from proxy.endpoints.splice import Splice
from proxy.engines.kinds import VLLM
from proxy.engines.resuming import progress_on
from proxy.errors import ApiError
from proxy.pipeline.relay import Answer, Relay
from tests.proxy.endpoints.samples import CONFIG, meter_for, payloads

WORDS = [" the", "cat", " Café", "你好", "\nend", " 42", " error"]
MARKS = [".", " ", "\n\n", '"', "\\", "🙂", "<", '"token_ids":[1]', ""]
HEAD = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "smollm2"}


def event(number, delta, ids, finish=None, **fields):
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish, "token_ids": ids}
    usage = {"prompt_tokens": 3, "total_tokens": 3 + number, "completion_tokens": number}
    return b"data: %b\n\n" % orjson.dumps(HEAD | {"choices": [choice], "usage": usage, **fields})


def opening():
    return event(0, {"role": "assistant", "content": ""}, None, prompt_token_ids=[1, 2, 3])


def random_answer(chance):
    events, thought_tokens, marks = [opening()], chance.choice([0, 10]), chance.choice([0, 0.3, 0.9])
    for number in range(1, chance.choice([5, 40, 300])):
        text = chance.choice(MARKS if chance.random() < marks else WORDS)
        delta = {"reasoning" if number <= thought_tokens else "content": text}
        oddities = [
            b": a comment\n\n",
            event(number, delta, [7, 8]),
            event(number, delta, [number]).replace(b"\n\n", b"\r\n\r\n"),
            event(number, {"tool_calls": [{"index": 0}]}, [number]),
            event(number, {"reasoning": "late"}, [number]),
            event(number, delta, [number], error={"message": "It broke."}),
        ]
        events.append(chance.choice(oddities) if chance.random() < 0.01 else event(number, delta, [number]))
    return [*events, event(len(events), {"content": "End"}, [9], "stop"), b"data: [DONE]\n\n"]


def in_pieces(events, chance):
    stream, ends = b"".join(events), list(itertools.accumulate(map(len, events)))
    cuts = {end for end in ends if chance.random() < 0.8} | set(chance.sample(range(1, len(stream)), 3))
    return [stream[start:end] for start, end in itertools.pairwise([0, *sorted(cuts | {len(stream)})])]


class Passage:
    """A relay that is given its pieces by hand."""

    def __init__(self, takes_shortcut, max_tokens=None, context=None, **fields):
        self.meter = meter_for("/v1/chat/completions", stream=True, **fields)
        self.splice, self.sent = Splice(progress_on(VLLM, max_tokens, context), lambda _: None), []
        idle, answer = mock.Mock(), Answer(self.meter, self.splice)
        self.relay = Relay(None, answer, CONFIG.limits, None, idle, lambda size: None)
        self.relay._idle, self.relay._write, self.relay._max_size = idle, self.sent.append, 1 << 30
        self.relay._shortcut = shortcut.shortcut_for(self.splice, self.meter) if takes_shortcut else None

    def state_after(self, piece):
        self.sent.clear()
        try:
            ending = self.relay._pass_events(piece)
        except ApiError as error:
            ending = error.code
        counts = self.meter.counted(), self.meter.events
        return ending, payloads(b"".join(self.sent)), counts, self.splice.can_pause, self.splice.progress.kept

    def resumed(self):
        self.splice.rewind()
        self.splice.progress.resume(body := {"messages": []})
        return body, self.splice.progress.reasoning_tokens


@pytest.mark.parametrize("seed", range(60))
def test_the_shortcut_gives_what_the_long_way_gives(seed):
    chance = random.Random(seed)
    limits = chance.choice([None, 30]), chance.choice([None, 60, 4096])
    short, long = Passage(True, *limits), Passage(False, *limits)
    pieces = in_pieces(random_answer(chance), chance)
    for piece in pieces[: chance.choice([None, len(pieces) // 2])]:
        state = short.state_after(piece)
        assert state == long.state_after(piece)
        if state[0]:
            return
    assert short.resumed() == long.resumed()


def test_few_events_of_a_pausable_answer_are_decoded_and_what_it_keeps_is_still_counted(monkeypatch):
    monkeypatch.setattr(splice, "read_object", decode := mock.Mock(wraps=splice.read_object))
    passage = Passage(True)
    passage.relay._hold = hold = mock.Mock()
    passage.state_after(opening())
    for number in range(1, 1002):
        passage.state_after(event(number, {"content": " word" if number % 5 else "."}, [100_000 + number]))
    assert (passage.meter.counted().completion, passage.splice.progress.kept) == (1001, 1001)
    assert decode.call_count < 20
    hold.assert_called_with(splice.SIZE_STEP)


def test_a_client_that_asked_for_running_counts_gets_each_events_own():
    passage = Passage(True, stream_options={"include_usage": True, "continuous_usage_stats": True})
    events = [opening(), *(event(number, {"content": " word"}, [number]) for number in range(1, 5))]
    counts = [passage.state_after(piece)[1][0]["usage"]["completion_tokens"] for piece in events]
    assert counts == [0, 1, 2, 3, 4]


def test_an_engine_whose_events_all_differ_costs_few_patterns():
    shortcut._pattern_from_text.cache_clear()
    passage = Passage(True)
    for piece in [opening(), *(event(n, {"content": " word"}, [n], sent_at=n) for n in range(1, 50))]:
        passage.state_after(piece)
    assert shortcut._pattern_from_text.cache_info().misses == shortcut.MAX_UNUSED_SAMPLES
