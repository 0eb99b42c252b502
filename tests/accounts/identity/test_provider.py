"""What providers do in their own ways. An outage or a wrong setting is called what it is."""

import pytest

from accounts.identity.claims import has_value
from accounts.identity.models import Identity, LinkRequest
from accounts.models import AuditEntry
from accounts.services import people, roles
from tests.accounts.identity.test_sso import ROLES, block, browser, clock, reason  # noqa: F401
from tests.support.accounts import OPERATOR
from tests.support.configuration import ENGINE_KEY
from tests.support.oidc import public_jwk, rsa_key

# ruff: noqa: F811 - the imported fixtures are used as parameters.

OUTAGE, SETUP = "Try again shortly", "set up wrongly"


def test_a_wrong_signature_causes_one_fetch_in_case_the_key_was_replaced(browser, provider, clock):
    browser.sign_in()
    clock.advance(5)
    provider.keys = [public_jwk(rsa_key("second"), "first")]
    assert browser.sign_in(key=rsa_key("second")).status_code == 302
    for _ in range(2):
        assert "signature is wrong" in reason(browser.sign_in())
    assert provider.calls["jwks"] == 2


def test_a_new_key_that_cannot_be_fetched_is_an_outage(browser, provider, clock):
    browser.sign_in()
    clock.advance(5)
    provider.down = {"jwks"}
    assert OUTAGE in reason(browser.sign_in(key=rsa_key("second"), header={"kid": "second"}), 503)
    assert browser.sign_in().status_code == 302


def test_an_applications_own_keys_are_fetched_from_where_the_block_says(browser, configure, provider):
    provider.answers["jwks?appid=llmflow"] = 200, {"keys": [public_jwk(rsa_key("second"), "own")]}
    own = {"key": rsa_key("second"), "header": {"kid": "own"}}
    assert "no RS256 key" in reason(browser.sign_in(**own))
    configure(block(provider, f'jwks_url = "{provider.issuer}jwks?appid=llmflow"\n{ROLES}'))
    assert browser.sign_in(**own).status_code == 302


def test_the_secret_goes_in_the_form_if_the_block_says_so(browser, configure, provider):
    method = 'token_endpoint_auth_method = "client_secret_post"'
    configure(block(provider, f'client_secret_file = "engine.key"\n{method}\n{ROLES}'))
    browser.sign_in()
    headers, form = provider.token_request
    assert (headers["authorization"], form["client_id"], form["client_secret"]) == (
        None,
        "llmflow",
        ENGINE_KEY,
    )


@pytest.mark.parametrize(
    ("route", "answer", "status", "said"),
    [
        ("token", (401, {"error": "invalid_client"}), 500, "token_endpoint_auth_method, which is none"),
        ("token", (400, {"error": "unauthorized_client"}), 500, "check client_id"),
        ("token", (400, {"error": "unsupported_grant_type"}), 500, "unsupported_grant_type"),
        ("token", (302, ""), 500, "answered 302"),
        ("token", (400, {"error": "temporarily_unavailable"}), 503, OUTAGE),
        ("token", (429, {}), 503, OUTAGE),
        ("token", (502, "<html>"), 503, OUTAGE),
        ("jwks", (404, ""), 500, "jwks answered 404"),
        ("jwks", (200, {"keys": []}), 500, "fit for signatures"),
        ("userinfo", (401, {"error": "invalid_token"}), 500, "userinfo answered 401"),
        ("userinfo", (200, "a.b.c.d.e"), 500, "it is encrypted"),
        ("userinfo", (200, "<html>"), 500, "neither JSON nor a JWT"),
    ],
)
def test_an_outage_is_told_from_a_wrong_setting(browser, provider, route, answer, status, said):
    provider.answers[route] = answer
    page = reason(browser.sign_in(preferred_username=None), status)
    assert (said in page, SETUP in page, OUTAGE in page) == (True, status == 500, status == 503)


@pytest.mark.parametrize(
    ("error", "status"), [("invalid_scope", 500), ("server_error", 503), ("access_denied", 403)]
)
def test_an_error_that_the_browser_brings_back_is_classed_and_still_counted(
    browser, configure, provider, error, status
):
    configure("auth_failures_per_minute = 1", block(provider))
    answers = [browser.come_back(browser.leave() | {"error": error}) for _ in range(2)]
    assert [answer.status_code for answer in answers] == [status, 429]


@pytest.mark.parametrize("name", ["newcomer", "kay", "kay@north.example"])
def test_nobody_is_turned_away_for_what_a_failed_userinfo_might_have_said(browser, cast, provider, name):
    roles.grant_role(OPERATOR, people.create_user(OPERATOR, "kay@north.example"), "member", cast.nlp)
    provider.down = {"userinfo"}
    told = {} if name == "newcomer" else {"groups": [], "realm_access": {"roles": []}}
    assert OUTAGE in reason(browser.sign_in(**{"preferred_username": name, "groups": None, **told}), 503)
    assert not (Identity.objects.exists() or LinkRequest.objects.exists())
    assert not AuditEntry.objects.filter(action="user.sign_in_refused").exists()


def test_a_token_that_says_enough_is_refused_even_while_userinfo_is_down(browser, provider):
    provider.down = {"userinfo"}
    claims = {"groups": [], "realm_access": {"roles": []}, "email_verified": False}
    assert "no role" in reason(browser.sign_in(**claims))


def test_signed_userinfo_needs_no_expiry(browser, provider):
    provider.answers["userinfo"] = 200, provider.token(exp=None, iat=None, preferred_username="signed")
    browser.sign_in(preferred_username=None, groups=None)
    assert (browser.who["user"], browser.roles) == ("signed", ["team_admin"])


@pytest.mark.parametrize(
    "wrong",
    [
        {"key": rsa_key("forged")},
        {"header": {"alg": "none"}},
        {"aud": "other"},
        {"iss": "https://other.example"},
    ],
)
def test_signed_userinfo_that_fails_a_check_gives_no_claim(browser, provider, wrong):
    provider.answers["userinfo"] = (
        200,
        provider.token(groups=["/a/admins"], realm_access={"roles": ["auditor"]}, **wrong),
    )
    browser.sign_in()
    assert browser.roles == ["team_admin"]
    assert "userinfo cannot be used" in reason(browser.sign_in(groups=None), 500)


@pytest.mark.parametrize("is_verified", ["True", 1])
def test_claims_may_come_as_a_bridge_from_saml_sends_them(browser, configure, provider, is_verified):
    configure(block(provider, f'subject_claim = "uid"\n{ROLES}'))
    browser.sign_in(
        uid=4711, preferred_username=["ada"], email=["Ada@north.example"], email_verified=is_verified
    )
    assert Identity.objects.values_list("subject", "user__name", "address").get() == (
        "4711",
        "ada",
        "ada@north.example",
    )


@pytest.mark.parametrize(
    ("found", "value", "matches"),
    [
        ([1042, 7], "7", True),
        (["E\u0301quipe"], "Équipe", True),
        (["\N{KELVIN SIGN}ernel"], "Kernel", False),
        ([True], "True", False),
        (None, "/", False),
    ],
)
def test_a_claim_matches_as_text_and_a_look_alike_does_not(found, value, matches):
    assert has_value({"groups": found}, "groups", value) is matches
