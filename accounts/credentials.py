"""Makes and compares secrets. Each has 256 random bits, is shown once and is stored as its SHA-256."""

import base64
import hashlib
import hmac
import re
import secrets

from django.utils.crypto import salted_hmac

KEY_PREFIX = "llmf-"
# A key that was imported from LiteLLM keeps its secret until it is rotated.
IMPORTED_KEY_PREFIX = "sk-"
KEY_PREFIXES = (KEY_PREFIX, IMPORTED_KEY_PREFIX)
TOKEN_PREFIX = "llma-"

# Words such as "task-planner" hold the second prefix too, so inside a word it counts only before a long tail.
_KEY_START = re.compile(r"llmf-|(?<![A-Za-z])sk-|sk-(?=[\w-]{22})")


def new_secret(prefix: str) -> str:
    return prefix + secrets.token_urlsafe(32)


def derived_secret(purpose: str, seed: str) -> str:
    """For a secret that the gateway needs again. The stored seed is of no use without the secret key."""
    derived = salted_hmac(purpose, seed, algorithm="sha256").digest()
    return base64.urlsafe_b64encode(derived).rstrip(b"=").decode()


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def matches(offered: str, expected: str) -> bool:
    """Compares in constant time. Hashing both first hides even the expected secret's length."""
    return hmac.compare_digest(digest(offered), digest(expected))


def without_key(text: str) -> str:
    """Cuts the text off after the prefix of anything in it that may be a key."""
    return text[: found.end()] if (found := _KEY_START.search(text)) else text


def bearer_token(authorization: str) -> str:
    scheme, _, token = authorization.strip().partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""
