import base64

import pytest

from proxy.http.key_headers import find_secret

KEY, TOKEN = "llmf-abc_DEF-1", "eyJhbGciOiJSUzI1NiJ9.e30.c2ln"


def basic(text):
    return f"Basic {base64.b64encode(text.encode()).decode()}"


@pytest.mark.parametrize("secret", [KEY, TOKEN])
@pytest.mark.parametrize(
    "lines",
    [
        "authorization: Bearer SECRET",
        "authorization: bearer \tSECRET ",
        "authorization: BEARER Bearer SECRET",
        "authorization: Api-Key SECRET",
        "authorization: SECRET",
        "x-api-key: SECRET",
        "x-api-key: Bearer SECRET",
        "api-key: SECRET",
        "x-goog-api-key: SECRET",
        "ocp-apim-subscription-key: SECRET",
        "x-litellm-api-key: SECRET",
        "authorization: Bearer eyJ.another.service|x-litellm-api-key: Bearer SECRET",
        "authorization: Bearer EMPTY|x-api-key: SECRET",
        "authorization: Bearer <missing API key>|api-key: SECRET",
        "authorization: Bearer|x-api-key: SECRET",
        "authorization: Basic !|x-api-key: SECRET",
        "x-api-key: |authorization: Bearer SECRET",
        "x-api-key: llmf-another|authorization: Bearer SECRET",
        "authorization: Bearer sk-none|authorization: Bearer SECRET",
        "authorization: Bearer sk-none, Bearer SECRET",
    ],
)
def test_the_secret_is_found_wherever_a_client_puts_it(lines, secret):
    headers = [line.replace("SECRET", secret).encode().split(b": ") for line in lines.split("|")]
    assert find_secret(headers) == secret


@pytest.mark.parametrize("userinfo", [f"ann:{KEY}", f"{KEY}:"])
def test_a_key_in_the_base_url_is_found(userinfo):
    assert find_secret([(b"authorization", basic(userinfo).encode())]) == KEY


def test_no_other_header_is_read():
    assert find_secret([(b"cookie", KEY.encode()), (b"authorization", b"Bearer")]) == ""


async def test_a_placeholder_beside_a_key_is_no_failure(gateway):
    reply = await gateway.chat(key="EMPTY", headers={"api-key": gateway.key})
    assert reply.status == 200


def test_an_imported_key_goes_before_a_placeholder_and_the_first_of_two_counts():
    assert find_secret([(b"authorization", b"Bearer EMPTY"), (b"api-key", b"sk-ours")]) == "sk-ours"
    for theirs in (b"sk-theirs", b"Bearer eyJ.another.service"):
        assert find_secret([(b"authorization", theirs), (b"x-litellm-api-key", b"sk-ours")]) == "sk-ours"
