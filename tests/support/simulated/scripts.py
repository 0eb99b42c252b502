"""The simulated model: its tokenizer, its template, and answers that follow their history."""

import functools
import json
import re
import zlib
from urllib.parse import quote, unquote

THINK, END_THINK, CALL, END_CALL, END = b"<think>", b"</think>", b"<tool_call>", b"</tool_call>", b"<|end|>"
ASSISTANT = b"<|assistant|>"
# What the model says when it is resumed from anything but a start of its answer.
LOST_PLACE = " LOST MY PLACE"

# A word with its space is one token. A character of three or four bytes is two.
_TOKEN = re.compile(rb"</?think>|</?tool_call>|<\|\w+\|>| ?[A-Za-z0-9]+| +|[\x80-\xff]{1,2}|.", re.S)
_spellings = {}


def words(count):
    """An answer of that many tokens, all different, each of them a checkpoint."""
    return " ".join(f"w{number}" for number in range(1, count + 1))


def tool_call(name, **arguments):
    return f"<tool_call>{name} {json.dumps(arguments)}</tool_call>"


def dictate(answer):
    """A prompt that is answered so, here and by vLLM's server with SCRIPTED_ANSWERS."""
    return "Say {{" + quote(answer, safe=" ") + "}}"


def say(answer):
    return [{"role": "user", "content": dictate(answer)}]


@functools.lru_cache(maxsize=64)
def tokenize(text):
    return tuple(_TOKEN.findall(text.encode() if isinstance(text, str) else text))


def ids_of(tokens):
    ids = [zlib.crc32(token) >> 1 for token in tokens]
    _spellings.update(zip(ids, tokens, strict=True))
    return ids


def tokens_of(ids):
    return tuple(_spellings[token_id] for token_id in ids)


def render(messages):
    turns = [f"<|{message['role']}|>{message.get('content') or ''}<|end|>" for message in messages]
    return "".join(turns).encode() + ASSISTANT


def script_for(prompt, usual):
    dictated = re.findall(rb"\{\{(.*?)\}\}", b"".join(prompt), re.S)
    return (*tokenize(unquote(dictated[-1].decode()) if dictated else usual), END)


def place_in(script, history):
    """How many of the script's tokens the history ends with. None if a chat's answer has strayed from it."""
    if ASSISTANT in history:
        said = history[history.index(ASSISTANT) + 1 :]
        return len(said) if script[: len(said)] == said else None
    sizes = (len(history) - start for start, token in enumerate(history) if token == script[0])
    return next((size for size in sizes if history[-size:] == script[:size]), 0)
