"""The text of a request's prompt, and a low guess at its tokens, for when no engine has counted them."""

import re
from typing import Any, NamedTuple

from proxy.endpoints.prepared import Body
from proxy.endpoints.rewriting.parsing import encode

# The fields of every endpoint that reach the model.
PROMPT_FIELDS = (
    "messages", "system", "instructions", "prompt", "input", "previous_input_messages", "tools",
    "chat_template_kwargs", "query", "queries", "documents", "items", "text_1", "text_2", "data_1", "data_2",
    "instruction",
)  # fmt: skip
# Templates write these out as JSON, names included.
_JSON_FIELDS = frozenset({"tools", "chat_template_kwargs"})
_NOT_TEXT = frozenset({
    "type", "id", "call_id", "tool_call_id", "tool_use_id", "uuid", "status", "cache_control", "signature",
    "encrypted_content", "media_type", "url", "image_url", "audio_url", "video_url", "file_url", "file_data",
})  # fmt: skip

# About the most that one token holds in the common vocabularies.
_TOKEN = re.compile(
    r"[\u3040-\u9fff\uac00-\ud7af]{1,2}"  # Chinese, Japanese or Korean
    r"|(?:[^\w\s]|_)?[^\W\d_\u3040-\u9fff\uac00-\ud7af]{1,12}"  # a word, and one mark before it
    r"|\d{1,3}"
    r"|(?:[^\w\s]|_){0,3}([^\w\s]|_)\1{0,63}"  # a few marks, or a rule of one
    r"|\s{128}"
)
# A longer text is judged by so many evenly spread samples, so that it does not stall others' streams.
SAMPLES, SAMPLE_LENGTH = 16, 512


class Prompt(NamedTuple):
    texts: list[str]
    # What is not among the texts, such as token IDs.
    tokens: int

    def guess(self) -> int:
        text = " ".join(self.texts)
        if len(text) <= SAMPLES * SAMPLE_LENGTH:
            return self.tokens + len(_TOKEN.findall(text))
        stride = len(text) // SAMPLES
        # Each process salts its hashes, so a client cannot know which parts to leave blank.
        first = hash(text) % (stride - SAMPLE_LENGTH + 1)
        starts = [first + stride * number for number in range(SAMPLES)]
        # Less one, since a sample may cut a token in two.
        found = sum(max(0, len(_TOKEN.findall(text, start, start + SAMPLE_LENGTH)) - 1) for start in starts)
        return self.tokens + found * len(text) // (SAMPLES * SAMPLE_LENGTH)


def prompt_of(body: Body, repeats: tuple[tuple[str, int], ...] = ()) -> Prompt:
    """A field that is repeated is among the texts once, and guessed at for the further times."""
    texts, tokens = [], sum(times * prompt_of({field: body[field]}).guess() for field, times in repeats)
    pending: list[tuple[str, Any]] = [(field, body[field]) for field in PROMPT_FIELDS if body.get(field)]
    while pending:
        field, value = pending.pop()
        if isinstance(value, str):
            texts.append(value)
        elif field in _JSON_FIELDS or (field == "input" and isinstance(value, dict)):
            texts.append(encode(value).decode())
        elif isinstance(value, list):
            others = [item for item in value if type(item) is not int]
            tokens += len(value) - len(others)
            pending += [("", item) for item in others]
        elif isinstance(value, dict):
            pending += [(name, item) for name, item in value.items() if _holds_text(name, value)]
    return Prompt(texts, tokens)


def _holds_text(name: str, part: dict[str, Any]) -> bool:
    return part.get("type") == "text" if name == "data" else name not in _NOT_TEXT
