"""Finds the key among a request's headers, wherever the client's SDK has put it."""

import base64
from collections.abc import Iterable

from accounts.credentials import IMPORTED_KEY_PREFIX, KEY_PREFIX

# In order of precedence. The first is for a gateway's key, beside another service's in `Authorization`.
_NAMES = (
    b"x-litellm-api-key",
    b"authorization",
    b"x-api-key",
    b"api-key",
    b"x-goog-api-key",
    b"ocp-apim-subscription-key",
)
_PRECEDENCE = {name: place for place, name in enumerate(_NAMES)}


def find_secret(headers: Iterable[tuple[bytes, bytes]]) -> str:
    """Many SDKs insist on a value of their own, so a placeholder gives way to what looks like a secret."""
    found = sorted([(_PRECEDENCE[name], value) for name, value in headers if name in _PRECEDENCE])
    offered = []
    for place, value in found:
        for word in _words_in(value.decode("latin-1")):
            if word.startswith(KEY_PREFIX) or (word.startswith("ey") and word.count(".") == 2):
                return word
            if place == 0 and word.startswith(IMPORTED_KEY_PREFIX):
                return word
            offered.append(word)
    # From the other headers only now, since placeholders and other services' keys begin as imported keys do.
    return min(offered, key=lambda word: not word.startswith(IMPORTED_KEY_PREFIX), default="")


def _words_in(value: str) -> list[str]:
    """Without the scheme. A proxy joins repeated headers with commas."""
    words = value.replace(",", " ").split(maxsplit=8)
    if len(words) == 2 and words[0].lower() == "basic":
        # This is how a client sends what its base URL has before an @.
        try:
            return base64.b64decode(words[1]).decode("latin-1").split(":", 1)
        except ValueError:
            return []
    return [word for word in words if word.lower() != "bearer"]
