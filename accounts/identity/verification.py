"""Verifies ID tokens and access tokens against signing keys that have been fetched already. No I/O."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jwt

from accounts import credentials
from accounts.identity.claims import TokenClaims
from llmflow.core.config.schema.identity import Jwt, Sso

MAX_TOKEN_LENGTH = 32 * 1024
MAX_KEYS = 100
MIN_RSA_BITS = 2048
ID_TOKEN_SKEW_SECONDS = 60
# The year 10000, as a Unix time. Python's dates end there.
MAX_TIME = 253_402_300_800

# The key type or curve of each algorithm. HMAC is left out, or a public key could serve as its secret.
KEY_TYPES = {
    **dict.fromkeys(("RS256", "RS384", "RS512", "PS256", "PS384", "PS512"), "RSA"),
    "ES256": "P-256",
    "ES384": "P-384",
    "ES512": "P-521",
    "EdDSA": "OKP",
}

# On malformed input, PyJWT raises these built-in errors as well as its own.
_MALFORMED = (jwt.PyJWTError, ValueError, TypeError, LookupError, OverflowError, RecursionError)


class InvalidToken(Exception):
    """The message is for the log, and never holds the token."""


class UnknownKey(InvalidToken):
    """The provider may have begun to sign with a new key."""


class SigningKey(NamedTuple):
    id: str | None
    type: str
    algorithm: str | None
    public_key: Any

    def suits(self, algorithm: str, key_id: str | None) -> bool:
        fits = self.type == KEY_TYPES[algorithm] and self.algorithm in (None, algorithm)
        return fits and key_id in (None, self.id)


def signing_keys(key_set: Mapping[str, Any]) -> tuple[SigningKey, ...]:
    """The keys of a JWKS, without those that are for encryption, symmetric, weak or malformed."""
    listed = key_set.get("keys")
    return tuple(filter(None, map(_signing_key, listed[:MAX_KEYS]))) if isinstance(listed, list) else ()


def verify_id_token(token: Any, keys: Sequence[SigningKey], sso: Sso, nonce: str) -> TokenClaims:
    """Makes the checks of OpenID Connect Core, 3.1.3.7."""
    _, claims = _verify(token, keys, sso.issuer, sso.client_id, ID_TOKEN_SKEW_SECONDS)
    if "iat" not in claims:
        raise InvalidToken("it has no iat")
    has_other_audiences = isinstance(claims["aud"], list) and len(claims["aud"]) > 1
    if claims.get("azp", None if has_other_audiences else sso.client_id) != sso.client_id:
        raise InvalidToken("its azp is not this client")
    if not isinstance(claims.get("nonce"), str) or not credentials.matches(claims["nonce"], nonce):
        raise InvalidToken("its nonce is not this login's")
    return claims


def verify_userinfo(token: str, keys: Sequence[SigningKey], sso: Sso) -> TokenClaims:
    """Makes the checks of OpenID Connect Core, 5.3.2, whose first edition let `iss` and `aud` be left out."""
    if token.count(".") != 2:
        raise InvalidToken("it is encrypted" if token.count(".") == 4 else "it is neither JSON nor a JWT")
    _, claims = _decoded(token, keys, {"verify_aud": False}, leeway=ID_TOKEN_SKEW_SECONDS)
    audience = claims.get("aud", sso.client_id)
    is_ours = sso.client_id in (audience if isinstance(audience, list) else [audience])
    if claims.get("iss", sso.issuer) != sso.issuer or not is_ours:
        raise InvalidToken("it is from another issuer, or for another client")
    return claims


def verify_access_token(token: str, keys: Sequence[SigningKey], settings: Jwt) -> TokenClaims:
    header, claims = _verify(token, keys, settings.issuer, settings.audience, settings.clock_skew)
    if settings.type and _media_type(header.get("typ")) != _media_type(settings.type):
        raise InvalidToken(f"its typ is not {settings.type}")
    if _is_id_token(header, claims):
        raise InvalidToken("it is an ID token")
    return claims


def stated_origin(token: str) -> tuple[object, list[object]]:
    """A token's issuer and audiences, unverified."""
    if len(token) > MAX_TOKEN_LENGTH:
        raise InvalidToken(f"it is longer than {MAX_TOKEN_LENGTH} characters")
    try:
        claims = jwt.decode(token, options={"verify_signature": False})
    except _MALFORMED as error:
        raise InvalidToken(f"{error!s:.200}") from None
    audience = claims.get("aud")
    return claims.get("iss"), audience if isinstance(audience, list) else [audience]


def _is_id_token(header: Mapping[str, Any], claims: TokenClaims) -> bool:
    """An ID token is no secret: signing out puts it into a URL."""
    # Keycloak and Cognito give both kinds the same header, and name the kind in a claim.
    if claims.get("typ") == "ID" or claims.get("token_use") == "id":
        return True
    # Some providers copy the nonce into access tokens too.
    is_typed = _media_type(header.get("typ")) == "at+jwt" or claims.get("typ") == "Bearer"
    is_marked = is_typed or claims.get("scope") or claims.get("scp")
    return not is_marked and any(name in claims for name in ("nonce", "at_hash", "c_hash"))


def _verify(
    token: Any, keys: Sequence[SigningKey], issuer: str, audience: str, skew: float
) -> tuple[Mapping[str, Any], TokenClaims]:
    if not isinstance(token, str) or len(token) > MAX_TOKEN_LENGTH:
        raise InvalidToken(f"it is missing, or longer than {MAX_TOKEN_LENGTH} characters")
    required = {"require": ["exp", "sub"]}
    header, claims = _decoded(token, keys, required, issuer=issuer, audience=audience, leeway=skew)
    for name in ("exp", "nbf", "iat"):
        if type(moment := claims.get(name, 0)) not in (int, float) or not 0 <= moment < MAX_TIME:
            raise InvalidToken(f"its {name} is not a time")
    if not claims["sub"]:
        raise InvalidToken("its sub is empty")
    return header, claims


def _decoded(
    token: str, keys: Sequence[SigningKey], options: Any, **expected: Any
) -> tuple[Mapping[str, Any], TokenClaims]:
    try:
        header = jwt.get_unverified_header(token)
        return header, _with_some_key(token, header, keys, options=options, **expected)
    except _MALFORMED as error:
        raise InvalidToken(f"{error!s:.200}") from None


def _with_some_key(
    token: str, header: Mapping[str, Any], keys: Sequence[SigningKey], **expected: Any
) -> TokenClaims:
    if (algorithm := header.get("alg")) not in KEY_TYPES:
        raise InvalidToken(f"the algorithm {algorithm!r:.20} is not accepted")
    if not (candidates := [key for key in keys if key.suits(algorithm, header.get("kid"))]):
        raise UnknownKey(f"the provider has no {algorithm} key {header.get('kid')!r:.80}")
    for key in candidates:
        try:
            return jwt.decode(token, key.public_key, [algorithm], **expected)
        except jwt.InvalidSignatureError:
            continue
    # Some providers give a new key the `kid` of the old one.
    raise UnknownKey("its signature is wrong")


def _signing_key(jwk: Any) -> SigningKey | None:
    try:
        kind = jwk["crv"] if jwk["kty"] == "EC" else jwk["kty"]
        if kind not in KEY_TYPES.values() or jwk.get("use", "sig") != "sig" or "d" in jwk:
            return None
        public_key = jwt.PyJWK(jwk).key
    except _MALFORMED:
        return None
    if kind == "RSA" and public_key.key_size < MIN_RSA_BITS:
        return None
    return SigningKey(jwk.get("kid"), kind, jwk.get("alg"), public_key)


def _media_type(name: object) -> str:
    return str(name).lower().removeprefix("application/")
