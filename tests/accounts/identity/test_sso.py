import base64
import html
import time
from urllib.parse import parse_qsl, urlsplit

import pytest
import time_machine
from rest_framework.test import APIClient

from accounts.identity import linking, refusal_audit, sso
from accounts.identity.models import Identity, Session, SpentState
from accounts.models import AuditEntry, User
from accounts.services import people, roles, tree
from tests.support.accounts import OPERATOR
from tests.support.clock import Clock
from tests.support.configuration import ENGINE_KEY, MASTER_KEY
from tests.support.oidc import public_jwk, rsa_key

CALLBACK = "https://llm.example/admin/callback"
ROLES = """
role {
  value = "lab"
  role  = "team_admin"
  team  = "nlp"
}
role {
  value = "/a/admins"
  role  = "proxy_admin"
}
role {
  claim = "realm_access.roles"
  value = "auditor"
  role  = "viewer"
  org   = "south"
}
"""


def block(provider, extra=ROLES):
    client = f'client_id = "llmflow"\nredirect_url = "{CALLBACK}"'
    return f'sso {{\nissuer = "{provider.issuer}"\n{client}\n{extra}\n}}'


class Browser(APIClient):
    def __init__(self, provider, org=""):
        super().__init__()
        self.provider, self.org = provider, org

    def leave(self, next="", **token):
        begun = self.get("/admin/login", {"next": next, "org": self.org})
        return self.provider.authorize(begun["Location"], **token)

    def come_back(self, query):
        return self.get("/admin/callback", query)

    def sign_in(self, **token):
        return self.come_back(self.leave(**token))

    @property
    def who(self):
        response = self.get("/admin/session")
        return response.json() if response.status_code == 200 else None

    @property
    def roles(self):
        return [grant["role"] for grant in self.who["roles"]]


@pytest.fixture
def browser(cast, configure, provider):
    configure(block(provider))
    return Browser(provider)


@pytest.fixture
def clock(browser, provider):
    sso.provider_of(provider.issuer, None)._clock = clock = Clock()
    return clock


def reason(response, status=403):
    assert response.status_code == status
    assert "__Host-llmflow-session" not in response.cookies
    return html.unescape(response.text)


def test_a_login_ends_at_the_session_with_the_roles_of_the_matching_blocks(browser):
    response = browser.sign_in()
    assert response["Location"] == "/admin/session"
    assert response.cookies["__Host-llmflow-session"]["max-age"] == 8 * 3600
    assert response.cookies["__Host-llmflow-login"]["max-age"] == 0
    assert browser.who["user"] == "ada"
    assert browser.who["roles"] == [{"role": "team_admin", "org": None, "team": "nlp"}]
    entry = AuditEntry.objects.get(action="user.signed_in")
    assert (entry.actor, entry.after) == ("ada", {"method": "sso", "claims": {"groups": ["lab"]}})


def test_another_claim_can_name_the_person(browser, configure, provider):
    configure(block(provider, f'username_claim = "upn"\n{ROLES}'))
    browser.sign_in(upn="lovelace@north.example")
    assert browser.who["user"] == "lovelace@north.example"


def test_the_request_uses_pkce_and_the_configured_redirect_whatever_the_host(browser, provider):
    provider.metadata["authorization_endpoint"] = f"{provider.issuer}authorization?p=policy"
    response = browser.get("/admin/login", headers={"host": "other.example"})
    asked = dict(parse_qsl(urlsplit(response["Location"]).query))
    assert (asked["redirect_uri"], asked["code_challenge_method"], asked["p"]) == (CALLBACK, "S256", "policy")
    assert asked["scope"] == "openid profile email"


@pytest.mark.parametrize(
    ("token", "why"),
    [
        ({"header": {"alg": "none"}}, "'none' is not accepted"),
        ({"header": {"alg": "HS256"}, "key": b"k"}, "'HS256' is not accepted"),
        ({"key": rsa_key("forged")}, "signature"),
        ({"header": {"kid": "other"}}, "no RS256 key"),
        ({"iss": "https://other.example"}, "issuer"),
        ({"aud": "other"}, "Audience"),
        ({"azp": "other"}, "azp"),
        ({"aud": ["llmflow", "other"]}, "azp"),
        ({"exp": 1000}, "expired"),
        ({"exp": None}, '"exp"'),
        ({"iat": None}, "iat"),
        ({"sub": None}, '"sub"'),
        ({"sub": "a\x00b"}, "no usable"),
        ({"nonce": "other"}, "nonce"),
        ({"nonce": None}, "nonce"),
    ],
)
def test_a_bad_id_token_is_refused(browser, provider, token, why):
    provider.metadata["userinfo_endpoint"] = None
    assert why in reason(browser.sign_in(**token))
    assert not Session.objects.exists() and not Identity.objects.exists()


def test_the_issuer_is_compared_with_its_closing_slash(browser, provider):
    assert "issuer" in reason(browser.sign_in(iss=provider.issuer.rstrip("/")))
    assert "another identity provider" in reason(browser.come_back(browser.leave() | {"iss": "other"}))


def test_a_token_from_a_slightly_fast_clock_or_without_a_kid_is_accepted(browser):
    browser.sign_in(iat=int(time.time()) + 5, header={"kid": None}, aud=["llmflow", "other"], azp="llmflow")
    assert browser.who


def test_userinfo_adds_claims_but_cannot_overrule_the_token_or_name_someone_else(browser, provider):
    provider.userinfo = {"groups": ["lab"], "preferred_username": "proxy_admin"}
    browser.sign_in(groups=None)
    assert (browser.who["user"], browser.roles) == ("ada", ["team_admin"])
    provider.userinfo = {"sub": "s-2"}
    assert "another subject" in reason(browser.sign_in())


def test_without_userinfo_a_login_goes_on_only_if_the_token_has_the_name(browser, provider):
    provider.down = {"userinfo"}
    assert "identity provider" in reason(browser.sign_in(preferred_username=None), 503)
    assert browser.sign_in().status_code == 302


def test_a_state_works_once_even_with_a_copy_of_the_cookie(browser):
    query = browser.leave()
    copy = browser.cookies["__Host-llmflow-login"].value
    assert browser.come_back(query).status_code == 302
    browser.cookies["__Host-llmflow-login"] = copy
    assert "used already" in reason(browser.come_back(query), 400)


def test_a_state_works_for_ten_minutes_in_the_browser_that_began_it(browser, provider):
    query, stranger = browser.leave(exp=int(time.time()) + 3600), Browser(provider)
    stranger.leave()
    assert "not in this browser" in reason(stranger.come_back(query), 400)
    with time_machine.travel(time.time() + 601):
        assert "10 minutes" in reason(browser.come_back(query), 400)
    assert not SpentState.objects.exists()
    with time_machine.travel(time.time() + 590):
        assert browser.come_back(query).status_code == 302


def test_three_tabs_sign_in_at_once_within_the_size_of_a_cookie(browser):
    paths = [f"/console/{number}".ljust(700, "x") for number in range(4)]
    queries = [browser.leave(next=path) for path in paths]
    assert len(browser.cookies["__Host-llmflow-login"].OutputString()) < 4096
    assert [browser.come_back(query)["Location"] for query in queries[1:]] == paths[1:]


@pytest.mark.parametrize(
    "outside", ["https://other.example/", "//other.example", "/\\other.example", "/\t/other.example", "x:y"]
)
def test_an_outside_next_is_not_followed(browser, outside):
    assert browser.sign_in(next=outside)["Location"] == "/admin/session"


def test_the_providers_error_is_shown_as_text_and_signs_nobody_out(browser):
    browser.sign_in()
    assert "planted" not in reason(browser.come_back({"error": "planted"}), 400)
    response = browser.come_back(browser.leave() | {"error": "denied", "error_description": "<b>No</b>"})
    assert "&lt;b&gt;No" in response.text
    assert browser.who


def test_made_up_codes_count_against_their_network_write_nothing_and_lock_nobody_out(
    browser, configure, provider
):
    configure("auth_failures_per_minute = 2", block(provider))
    answers = [browser.come_back(browser.leave() | {"code": "made-up"}) for _ in range(3)]
    assert [answer.status_code for answer in answers] == [400, 400, 429]
    assert not SpentState.objects.exists()
    assert browser.sign_in().status_code == 302


def test_refusals_are_audited_once_an_hour_and_strangers_crowd_nobody_out(browser, monkeypatch):
    def refused():
        entries = AuditEntry.objects.filter(action="user.sign_in_refused").order_by("number")
        return [entry.target for entry in entries]

    monkeypatch.setattr(refusal_audit, "MAX_UNLINKED", 2)
    browser.sign_in()
    browser.sign_in(key=rsa_key("forged"))
    for name in ("bo", "bo", "cy", "di"):
        browser.sign_in(sub=name, preferred_username=name, groups=None)
    for _ in range(2):
        browser.sign_in(groups=None)
    assert refused() == ["bo", "cy", "ada"]
    assert "no role" in AuditEntry.objects.latest("number").after["reason"]
    with time_machine.travel(time.time() + 3601):
        browser.sign_in(sub="di", preferred_username="di", groups=None)
    assert refused()[3:] == ["di"]


def test_someone_without_a_role_is_told_why_and_leaves_no_account(browser, provider, caplog):
    assert "knows you as ada, but you have no role" in reason(browser.sign_in(groups=["private-club"]))
    assert not User.objects.named("ada").exists()
    assert "'groups'" in caplog.text and "'preferred_username'" in caplog.text
    assert "private-club" not in caplog.text and provider.id_token not in caplog.text


@pytest.mark.parametrize(
    ("claims", "granted"),
    [
        ({"groups": ["/lab"]}, ["team_admin"]),
        ({"groups": "lab"}, ["team_admin"]),
        ({"groups": ["lab", "/b/admins", "admins", 7]}, ["team_admin"]),
        ({"groups": ["/lab", "lab", "/a/admins", "/b/admins"]}, ["proxy_admin", "team_admin"]),
        ({"groups": {"lab": {"1": "example.org"}, "other": {"/a/admins": "x"}}}, ["team_admin"]),
        ({"groups": {"lab": True, "/a/admins": False}}, ["team_admin"]),
        ({"groups": "laboratory", "realm_access": {"roles": ["auditor"]}}, ["viewer"]),
    ],
)
def test_groups_match_whole_with_or_without_a_leading_slash(browser, claims, granted):
    browser.sign_in(**claims)
    assert browser.roles == granted


def test_withheld_groups_are_explained_unless_provisioning_gives_a_role(browser, cast):
    overage = {"groups": None, "_claim_names": {"groups": "src1"}}
    assert "left out your groups" in reason(browser.sign_in(**overage))
    roles.grant_role(OPERATOR, ada := people.create_user(OPERATOR, "ada"), "member", cast.nlp, source="scim")
    linking.link(OPERATOR, ada, browser.provider.issuer, "s-1")
    browser.sign_in(**overage)
    assert browser.roles == ["member"]


def test_a_person_is_matched_by_address_once_and_then_by_subject(browser, cast):
    people.rename_user(OPERATOR, cast.org_admin, "user@example.org")
    assert "no role" in reason(browser.sign_in(preferred_username="user@other.example", groups=None))
    browser.sign_in(email="User@Example.org", email_verified=True, groups=None)
    assert (browser.who["user"], browser.roles) == ("user@example.org", ["org_admin"])
    browser.sign_in(preferred_username="proxy_admin", groups=None)
    assert browser.who["user"] == "user@example.org"
    assert "another account" in reason(browser.sign_in(preferred_username="user@example.org", sub="s-2"))


def test_an_admin_who_is_linked_in_advance_cannot_be_claimed_by_name(browser, provider, master):
    def link(name, subject, issuer=provider.issuer):
        return master.put(
            f"/admin/users/{name}/identities", {"issuer": issuer, "subject": subject}
        ).status_code

    assert [link("proxy_admin", "s-9") for _ in range(2)] == [200, 200]
    assert [link("proxy_admin", "s-8"), link("member", "s-9")] == [409, 409]
    assert link("member", "s-8", provider.issuer.rstrip("/")) == link("member", "s" * 256) == 400
    assert "another account" in reason(browser.sign_in(preferred_username="Proxy_Admin"))
    browser.sign_in(sub="s-9", groups=None)
    assert browser.who["user"] == "proxy_admin"


def test_unlinking_ends_the_sessions_and_lets_a_new_subject_be_that_person(browser, master):
    browser.sign_in()
    assert [link["subject"] for link in master.get("/admin/users/ada/identities").json()["data"]] == ["s-1"]
    assert master.delete("/admin/users/ada/identities").status_code == 204
    assert browser.who is None
    master.put("/admin/users/ada/identities", {"issuer": browser.provider.issuer, "subject": "s-2"})
    browser.sign_in(sub="s-2")
    assert browser.who["user"] == "ada"


@pytest.mark.parametrize(
    ("claims", "name"),
    [
        ({"email": "ada@example.org", "email_verified": True}, "ada@example.org"),
        ({"email": "ada@example.org"}, "s-1"),
        ({"preferred_username": "Ada <L>"}, "s-1"),
        ({"sub": "https://idp.example/17"}, "person-"),
    ],
)
def test_the_name_falls_back_to_a_verified_address_and_then_the_subject(browser, provider, claims, name):
    provider.userinfo = {"email": "other@example.org", "email_verified": True}
    if "email" not in claims:
        provider.userinfo = {}
    browser.sign_in(**{"preferred_username": None, **claims})
    assert browser.who["user"].startswith(name)


def test_changes_of_roles_blocks_teams_and_people_act_on_the_next_request(browser, cast, configure, provider):
    linking.link(OPERATOR, cast.other_member, provider.issuer, "s-1")
    browser.sign_in(groups=["lab", "/a/admins"])
    assert browser.roles == ["member", "proxy_admin", "team_admin"]
    roles.remove_role(OPERATOR, cast.other_member, "member", cast.chem)
    tree.disable_team(OPERATOR, cast.nlp)
    assert browser.roles == ["proxy_admin"]
    configure(block(provider, ""))
    assert browser.roles == []
    people.disable_user(OPERATOR, cast.other_member)
    assert browser.who is None
    assert "disabled by an administrator" in reason(browser.sign_in())


def test_removing_the_sso_block_ends_its_sessions(browser, configure):
    browser.sign_in()
    configure()
    assert browser.who is None
    assert "not set up" in reason(browser.get("/admin/login"), 404)


def test_the_admin_api_takes_a_session_with_its_csrf_token_from_our_own_origin(browser):
    def create(**headers):
        return browser.post("/admin/keys", {"team": "nlp"}, headers=headers).status_code

    browser.sign_in()
    token = browser.who["csrf_token"]
    assert browser.get("/admin/keys").status_code == 200
    assert create() == 403
    assert create(x_csrf_token=token, sec_fetch_site="cross-site") == 403
    assert create(x_csrf_token=token, origin="https://other.example") == 403
    assert create(x_csrf_token=token, origin="https://llm.example") == 201
    assert create(authorization=f"Bearer {MASTER_KEY}", origin="https://other.example") == 201
    assert create(authorization="Bearer wrong", x_csrf_token=token) == 401


def test_logout_ends_the_session_and_names_the_providers_own_logout(browser, provider):
    browser.sign_in()
    assert provider.id_token not in str(Session.objects.values().get())
    assert browser.post("/admin/logout").status_code == 403
    response = browser.post("/admin/logout", headers={"x-csrf-token": browser.who["csrf_token"]})
    expected = f"{provider.issuer}end?client_id=llmflow&id_token_hint={provider.id_token}"
    assert response.json() == {"end_session_url": expected}
    assert not Session.objects.exists()
    assert browser.get("/admin/session").status_code == 401


def test_the_client_secret_goes_where_the_provider_takes_it(browser, configure, provider, clock):
    def sent():
        clock.advance(3600)
        browser.sign_in()
        headers, form = provider.token_request
        return headers["authorization"], form.get("client_secret")

    assert sent() == (None, None)
    configure(block(provider, f'client_secret_file = "engine.key"\n{ROLES}'))
    assert sent() == (f"Basic {base64.b64encode(f'llmflow:{ENGINE_KEY}'.encode()).decode()}", None)
    provider.metadata["token_endpoint_auth_methods_supported"] = ["client_secret_post"]
    assert sent() == (None, ENGINE_KEY)


def test_discovery_is_retried_at_a_pace_and_kept_through_a_later_outage(browser, provider, clock):
    provider.down = {"discovery"}
    for _ in range(3):
        assert "identity provider" in reason(browser.get("/admin/login"), 503)
    assert provider.calls["discovery"] == 1
    for provider.down in (set(), {"discovery"}):
        clock.advance(3600)
        assert browser.sign_in().status_code == 302


@pytest.mark.parametrize(
    ("metadata", "logged"),
    [
        ({"issuer": "https://other.example"}, "calls itself"),
        ({"token_endpoint": "http://other.example/token"}, "token_endpoint must be an https"),
        ({"jwks_uri": None}, "no jwks_uri"),
        ({"authorization_endpoint": None}, "no authorization_endpoint"),
    ],
)
def test_an_unfit_discovery_document_is_named_as_a_setup_fault(browser, provider, caplog, metadata, logged):
    provider.metadata = metadata
    for _ in range(2):
        assert logged in reason(browser.get("/admin/login"), 500)
    assert logged in caplog.text


def test_keys_are_fetched_once_until_the_provider_signs_with_a_new_one(browser, provider, clock):
    for _ in range(2):
        browser.sign_in()
        clock.advance(60)
    provider.keys = [public_jwk(rsa_key("second"), "second")]
    assert browser.sign_in(key=rsa_key("second"), header={"kid": "second"}).status_code == 302
    assert provider.calls["jwks"] == 2
