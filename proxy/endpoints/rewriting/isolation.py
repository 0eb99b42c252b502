"""Keeps callers out of each other's prefix cache, whose timing would give their prompts away."""

import base64
import hmac
from functools import lru_cache

from accounts.callers import Caller
from llmflow.core.config import Config
from llmflow.core.config.secrets import read_secret_bytes

MAX_CACHED_SCOPES = 16_384


class CacheScope:
    """Those who may share a cache. The salt is stable, since a random one would defeat caching."""

    def __init__(self, key: bytes, scope: str) -> None:
        self._key, self._scope = key, scope
        self.salt = self._sign(scope)

    def media_id(self, uuid: str) -> str:
        """vLLM caches media under the client's own ID, unsalted, so the ID is signed with the scope."""
        return "llmf-" + self._sign(f"{self._scope}\0{uuid}")

    def _sign(self, text: str) -> str:
        signature = hmac.digest(self._key, text.encode(errors="surrogatepass"), "sha256")
        return base64.urlsafe_b64encode(signature).rstrip(b"=").decode()


class Isolation:
    def __init__(self, config: Config) -> None:
        self._level = config.cache_isolation
        key = read_secret_bytes(config.cache_salt_key_file, config) if config.cache_salt_key_file else b""
        self._scope = lru_cache(MAX_CACHED_SCOPES)(lambda scope: CacheScope(key, scope))

    def scope_of(self, caller: Caller) -> CacheScope | None:
        if self._level == "none":
            return None
        person, key = f"{caller.team}/{caller.person}", caller.key_id
        if caller.pseudonym:
            # Apart from the person's own keys, since whoever runs a front end can name anyone.
            person = key = f"{caller.key_id}/{caller.pseudonym}"
        name = {"person": person, "key": key, "team": caller.team, "org": caller.org}[self._level]
        return self._scope(f"{self._level}:{name}")
