import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from accounts.identity.verification import InvalidToken, signing_keys, verify_access_token
from llmflow.core.config.schema.identity import Jwt
from tests.support.oidc import public_jwk, rsa_key

KEYS = {
    "RS512": rsa_key("first"),
    "PS256": rsa_key("first"),
    "ES256": ec.generate_private_key(ec.SECP256R1()),
    "ES384": ec.generate_private_key(ec.SECP384R1()),
    "EdDSA": ed25519.Ed25519PrivateKey.generate(),
}


def verify(provider, token, *jwks):
    settings = Jwt(issuer=provider.issuer, audience="llmflow")
    return verify_access_token(token, signing_keys({"keys": list(jwks)}), settings)


@pytest.mark.parametrize("algorithm", KEYS)
def test_each_asymmetric_family_is_verified_even_among_keys_that_share_an_id(provider, algorithm):
    jwks = [public_jwk(key, "first", name) for name, key in KEYS.items()]
    token = provider.token(key=KEYS[algorithm], header={"alg": algorithm})
    assert verify(provider, token, *jwks)["sub"] == "s-1"


def test_a_key_serves_only_the_algorithm_that_it_names(provider):
    with pytest.raises(InvalidToken, match="no RS256 key"):
        verify(provider, provider.token(), public_jwk(rsa_key("first"), "first", alg="PS256"))


def test_unfit_keys_are_passed_over_and_spoil_no_others():
    good = public_jwk(rsa_key("first"), "good")
    unfit = [
        good | {"use": "enc"},
        good | {"e": "AQ"},
        good | {"n": 7},
        public_jwk(rsa.generate_private_key(65537, 1024), "short"),
        {"kty": "oct", "k": "c2VjcmV0"},
        "text",
        None,
    ]
    assert [key.id for key in signing_keys({"keys": [*unfit, good]})] == ["good"]
    assert signing_keys({"keys": "text"}) == ()
