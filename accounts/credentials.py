"""Makes and compares secrets. Each has 256 random bits, is shown once and is stored as its SHA-256."""

import base64
import hashlib
import hmac
import secrets

from django.utils.crypto import salted_hmac

KEY_PREFIX = "llmf-"
TOKEN_PREFIX = "llma-"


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


def bearer_token(authorization: str) -> str:
    scheme, _, token = authorization.strip().partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""
