"""Whatever a client sends as its bearer token, it is let in or refused, and nothing breaks."""

import asyncio

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.oidc import segment

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=20),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)
HEADERS = st.dictionaries(st.sampled_from(["alg", "kid", "typ", "crit", "b64", "jwk"]), JSON, max_size=2)
CLAIMS = ["iss", "aud", "sub", "exp", "nbf", "iat", "jti", "groups", "preferred_username", "_claim_names"]
# One gateway serves every example.
EXAMPLES = settings(max_examples=150, suppress_health_check=list(HealthCheck))


@pytest.fixture
async def status_of(start_gateway, provider):
    mapping = 'map {\nvalue = "lab"\nteam = "nlp"\n}'
    block = f'jwt {{\nissuer = "{provider.issuer}"\naudience = "llmflow"\n{mapping}\n}}'
    gateway, loop = await start_gateway("auth_failures_per_minute = 0", block), asyncio.get_running_loop()

    async def ask(token):
        return (await gateway.get("/v1/models", key=token)).status

    assert await ask(provider.token()) == 200
    return lambda token: asyncio.run_coroutine_threadsafe(ask(token), loop).result(20)


async def test_nothing_that_the_provider_did_not_sign_is_let_in(status_of, provider):
    genuine = provider.token()
    header, claims, signature = genuine.split(".")
    headers = HEADERS.map(lambda fields: {"alg": "RS256", "kid": "first", **fields})
    parts = (JSON | st.binary(max_size=40)).map(segment) | st.text(max_size=10)
    forged = st.tuples(
        st.just(header) | headers.map(segment) | parts, st.just(claims) | parts, st.just(signature) | parts
    ).map(".".join)
    # The last character of a signature has bits that do not count, so is left alone.
    positions = st.integers(0, len(genuine) - 2)
    edited = st.builds(
        lambda at, char: genuine[:at] + char + genuine[at + 1 :], positions, st.sampled_from("Az0_.=")
    )

    @EXAMPLES
    @given((forged | edited).filter(lambda token: token != genuine))
    def check(token):
        assert status_of(token) == 401

    await asyncio.to_thread(check)


async def test_a_signed_token_with_odd_claims_is_let_in_only_if_those_that_matter_are_sound(
    status_of, provider
):
    @EXAMPLES
    @given(st.dictionaries(st.sampled_from(CLAIMS), JSON, min_size=1, max_size=2))
    def check(odd):
        assert status_of(provider.token(**odd)) in ([401] if odd.keys() & {"iss", "aud"} else [200, 401])

    await asyncio.to_thread(check)
