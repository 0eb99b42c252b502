import pytest

from proxy.engines.kinds import LLAMACPP
from proxy.engines.resuming import Step, progress_on

WORDS = ["word", "\n  42", "你好", " हिन्दी", "ें", "ที่นี่", " தமிழ்", "e\u0301"]
OTHERS = [" ", "word ", "a<", "<function", "\ufffd", "है।", "ที่ ", "🙂"]


@pytest.mark.parametrize("text", WORDS + OTHERS)
def test_a_word_of_any_script_is_a_checkpoint_and_nothing_else_is(text):
    step = progress_on(LLAMACPP).add({"choices": [{"text": text}], "timings": {"predicted_n": 1}})
    assert (step is Step.CHECKPOINT) == (text in WORDS)
