"""OpenID Connect access tokens in place of keys."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from accounts.callers import Caller
from accounts.changes import EVERYTHING
from accounts.identity import synthetic_keys
from accounts.identity.claims import TokenClaims
from accounts.identity.provider import Provider, ProviderError
from accounts.identity.refusals import SignInRefused
from accounts.identity.verification import InvalidToken, UnknownKey, stated_origin, verify_access_token
from llmflow.core.config.schema.identity import Jwt
from llmflow.core.db.queries import run_query
from llmflow.core.jobs import Job
from proxy.auth.cache import KeyCache

logger = logging.getLogger(__name__)

CHECK_SECONDS = 10
# Anyone can send bad tokens without end. The rest are only counted, in the next check's log line.
MAX_REFUSALS_LOGGED_PER_CHECK = 50
# The most tokens that may wait for one provider's keys, so that it leaves room for the others' tokens.
MAX_WAITING = 256


class TokenCache(KeyCache):
    """Apart from the keys' cache, since each person brings a new token every few minutes."""

    def is_recent_miss(self, digest: str) -> bool:
        """A token that was refused may be good a moment later, once its signing key has been fetched."""
        return False

    def forget_expired(self) -> None:
        now = time.time()
        for digest in [digest for digest, known in self._known.items() if known.caller.valid_until <= now]:
            del self._known[digest]


class AccessTokens:
    """Without a `jwt` block it has no settings, and accepts nothing. Each block has keys of its own."""

    def __init__(self, ttl: float, clock: Callable[[], float]) -> None:
        self.cache = TokenCache(ttl, clock)
        # Both by the name of the block's organisation, which is empty for the top level.
        self.settings: Mapping[str, Jwt] = {}
        self._keys: Mapping[str, _SigningKeys] = {}
        self._clock = clock
        self._refusals = 0
        self.job = Job("refresh-signing-keys", self.refresh, CHECK_SECONDS, at_start=True)

    def configure(self, settings: Mapping[str, Jwt]) -> None:
        """After a change, every cached token is checked again. The same provider's keys are kept."""
        if settings == self.settings:
            return
        known = {keys.source: keys for keys in self._keys.values()}
        sources = {org: (jwt.issuer, jwt.min_refresh, jwt.jwks_url) for org, jwt in settings.items()}
        self._keys = {
            org: known.get(source) or _SigningKeys(source, self._clock) for org, source in sources.items()
        }
        self.settings = settings
        self.cache.invalidate(EVERYTHING)
        self.job.wake()

    async def refresh(self) -> None:
        self.cache.forget_expired()
        if (unlogged := self._refusals - MAX_REFUSALS_LOGGED_PER_CHECK) > 0:
            logger.info("refused %d more access tokens", unlogged)
        self._refusals = 0
        await asyncio.gather(
            *(keys.refresh() for keys in self._keys.values() if keys.provider.keys_are_stale())
        )

    async def find_caller(self, token: str) -> Caller | None:
        """Raises `ProviderError` if the provider's being down is why the token cannot be checked."""
        # Read once, so that a reload meanwhile cannot pair one provider's token with another's settings.
        blocks, keys = self.settings, self._keys
        try:
            settings = blocks[org := _org_of(token, blocks)]
            claims = await keys[org].verify(token, settings)
            caller = await run_query(synthetic_keys.caller_for, settings, claims, org)
        except (InvalidToken, SignInRefused) as reason:
            self._refusals += 1
            if self._refusals <= MAX_REFUSALS_LOGGED_PER_CHECK:
                logger.info("refused an access token: %s", reason)
            return None
        return replace(caller, valid_until=claims["exp"] + settings.clock_skew)


def _org_of(token: str, blocks: Mapping[str, Jwt]) -> str:
    """Whose block the token says that it is for. Only that block's keys and settings may then verify it."""
    if len(blocks) == 1:
        return next(iter(blocks))
    issuer, audiences = stated_origin(token)
    fitting = [org for org, jwt in blocks.items() if jwt.issuer == issuer and jwt.audience in audiences]
    if len(fitting) != 1:
        raise InvalidToken(f"its issuer, {issuer!r:.200}, and its audience fit {len(fitting)} jwt blocks")
    return fitting[0]


class _SigningKeys:
    def __init__(self, source: tuple[str, float, str | None], clock: Callable[[], float]) -> None:
        self.source, self.provider = source, Provider(*source, clock)
        self._fetch: asyncio.Future[None] | None = None
        # Not the loop's few shared threads, all of which providers that hang could take.
        self._thread = ThreadPoolExecutor(1, "signing-keys")
        self._waiting = 0

    async def verify(self, token: str, settings: Jwt) -> TokenClaims:
        try:
            return verify_access_token(token, self.provider.keys(), settings)
        except UnknownKey:
            if self._waiting >= MAX_WAITING:
                raise ProviderError(f"{MAX_WAITING} tokens are waiting for its keys already") from None
        self._waiting += 1
        try:
            await self.refresh()
        finally:
            self._waiting -= 1
        return verify_access_token(token, self.provider.latest_keys(), settings)

    async def refresh(self) -> None:
        """However many tokens are waiting, they share one fetch on one thread."""
        if self._fetch is None or self._fetch.done():
            if not self.provider.may_refresh_keys():
                return
            self._fetch = asyncio.get_running_loop().run_in_executor(self._thread, self.provider.refresh_keys)
        await asyncio.shield(self._fetch)
