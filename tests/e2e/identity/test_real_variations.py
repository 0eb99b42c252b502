"""Clients that are registered in other ways at a real OpenID provider, whose ID tokens say little."""

import re

import httpx
import pytest

from accounts.identity import sso
from tests.accounts.identity.test_sso import CALLBACK, Browser, reason
from tests.support.oidc import REAL_CLIENT_SECRET, real_provider

pytestmark = pytest.mark.long

SSO = """
sso {{
  issuer             = "{issuer}"
  client_id          = "{client}"
  client_secret_file = "sso.secret"
  redirect_url       = "{callback}"
  scopes             = ["openid", "profile", "email", "groups"]
  {extra}
  role {{
    value = "lab-nlp"
    role  = "member"
    team  = "nlp"
  }}
}}
"""


@pytest.fixture(scope="module")
def issuer(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BARE_ID_TOKENS", "1")
        with real_provider(tmp_path_factory.mktemp("oidc") / "provider.log", CALLBACK) as issuer:
            yield issuer


@pytest.fixture
def sign_in(cast, configure, issuer, tmp_path):
    def sign_in(client, login, extra="", secret=REAL_CLIENT_SECRET):
        """Fills in the provider's two forms, and gives the browser with the gateway's answer."""
        sso.provider_of.cache_clear()
        (tmp_path / "sso.secret").write_text(secret)
        configure(SSO.format(issuer=issuer, client=client, callback=CALLBACK, extra=extra))
        browser = Browser(None)
        with httpx.Client(trust_env=False, timeout=30) as visitor:
            answer = visitor.get(browser.get("/admin/login")["Location"])
            while not answer.headers.get("location", "").startswith(CALLBACK):
                if answer.next_request:
                    answer = visitor.send(answer.next_request)
                else:
                    prompt = re.search(r'name="prompt" value="(\w+)"', answer.raise_for_status().text)[1]
                    answer = visitor.post(
                        answer.url, data={"prompt": prompt, "login": login, "password": "any"}
                    )
        return browser, browser.come_back(dict(httpx.URL(answer.headers["location"]).params))

    return sign_in


@pytest.mark.parametrize("name", ["o'neil@example.org", "अनिल", "a_example.org#EXT#@t.example", "NORTH\\kay"])
def test_signed_userinfo_alone_gives_the_name_and_the_groups(sign_in, name):
    browser, _ = sign_in("signed", f"s-1/{name}")
    assert (browser.who["user"], browser.roles) == (name, ["member"])


def test_a_client_that_is_registered_for_the_form_signs_in(sign_in):
    browser, _ = sign_in("form", "s-1/ada", 'token_endpoint_auth_method = "client_secret_post"')
    assert browser.who["user"] == "ada"


def test_a_refused_client_is_a_setup_fault(sign_in):
    page = reason(sign_in("form", "s-1/ada", secret="not the secret")[1], 500)
    assert "invalid_client" in page and "token_endpoint_auth_method, which is client_secret_basic" in page


def test_groups_that_only_a_failing_userinfo_has_are_an_outage(sign_in, issuer):
    httpx.put(f"{issuer}/down/me", trust_env=False)
    try:
        assert "Try again shortly" in reason(sign_in("llmflow", "ada", 'username_claim = "sub"')[1], 503)
    finally:
        httpx.delete(f"{issuer}/down/me", trust_env=False)
    assert sign_in("llmflow", "ada", 'username_claim = "sub"')[0].roles == ["member"]
