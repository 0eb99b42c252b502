import pytest

from proxy.engines.kinds import LLAMACPP, VLLM
from proxy.engines.resuming import CONTEXT_MARGIN, Step, progress_on

WORDS = ["word", "\n  42", "你好", " हिन्दी", "ें", "ที่นี่", " தமிழ்", "e\u0301"]
OTHERS = [" ", "word ", "a<", "<function", "\ufffd", "है।", "ที่ ", "🙂"]


@pytest.mark.parametrize("text", WORDS + OTHERS)
def test_a_word_of_any_script_is_a_checkpoint_and_nothing_else_is(text):
    step = progress_on(LLAMACPP).add({"choices": [{"text": text}], "timings": {"predicted_n": 1}})
    assert (step is Step.CHECKPOINT) == (text in WORDS)


@pytest.mark.parametrize(("stated", "taken"), [(4, 4), ("4", 3), (0, 3), (None, 3)])
@pytest.mark.parametrize("ids", [b"[7,8,9]", b" [7, 8, 9]"])
def test_a_prompt_takes_as_much_of_the_context_as_the_engine_says_or_else_as_it_has_ids(stated, taken, ids):
    progress = progress_on(VLLM, context=100)
    assert progress.without_prompt(b'{"prompt_token_ids":%b}' % ids) == b'{"prompt_token_ids":null}'
    progress.add({"choices": [{"text": "word", "token_ids": [10]}], "usage": {"prompt_tokens": stated}})
    assert progress.room() == 100 - CONTEXT_MARGIN - taken - 1
