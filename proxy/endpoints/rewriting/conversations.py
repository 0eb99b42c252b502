"""Names the conversation that a request belongs to, by hashes that stay the same from turn to turn."""

from bisect import bisect_right
from hashlib import blake2b

from proxy.endpoints.prepared import Body
from proxy.endpoints.rewriting.parsing import encode

# Of a long text, only this much of each end is read.
SAMPLE_LENGTH = 1024
# Of the messages before the user's first, and of a message's parts, only so many are.
MAX_PIECES = 16
# A text prompt has no turns, so it is known by its beginnings of these lengths. The last few that it reaches
# find its previous turn, unless that was under a third as long.
_LENGTHS = sorted({round(16 * 1.1**step) for step in range(160)})
_BEGINNINGS = 12


def conversation_of(body: Body, hint: str, salt: str) -> tuple[str, ...]:
    """The key to remember it by, and then those that it may have had before. Empty if it has no prompt."""
    scope = salt, body["model"]
    stated = body.get("prompt_cache_key")
    if hint := stated if isinstance(stated, str) and stated else hint:
        return (_key(*scope, "hint", _sample(hint)),)
    turns = body.get("messages") or body.get("input")
    if turns is None:
        return _keys_of_text(scope, body.get("prompt"))
    opening = _texts(body.get("system") or body.get("instructions"))
    for turn in turns[:MAX_PIECES] if isinstance(turns, list) else [{"content": turns}]:
        if isinstance(turn, dict):
            opening += _texts(turn.get("content"))
            if turn.get("role") == "user":
                break
    return (_key(*scope, *opening),)


def _keys_of_text(scope: tuple[str, str], prompt: object) -> tuple[str, ...]:
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        prompt = prompt[0]
    if not isinstance(prompt, str | list):
        return ()
    lengths = _LENGTHS[: bisect_right(_LENGTHS, len(prompt))][-_BEGINNINGS:] or [len(prompt)]
    return tuple(
        _key(*scope, end, prompt[: min(end, SAMPLE_LENGTH)], prompt[max(0, end - SAMPLE_LENGTH) : end])
        for end in reversed(lengths)
    )


def _texts(content: object) -> list[str]:
    """Only the words: from turn to turn, clients move their cache marks and change a string into parts."""
    parts = content[:MAX_PIECES] if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return [_sample(text) for text in texts if isinstance(text, str)]


def _sample(text: str) -> str:
    if len(text) <= 2 * SAMPLE_LENGTH:
        return text
    return f"{text[:SAMPLE_LENGTH]}{len(text)}{text[-SAMPLE_LENGTH:]}"


def _key(*pieces: object) -> str:
    return blake2b(encode({"": pieces}), digest_size=8).hexdigest()
