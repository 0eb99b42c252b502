"""Where provisioning and signing in meet."""

import time

import pytest

from accounts.identity import synthetic_keys
from accounts.identity.refusals import SignInRefused
from accounts.models import User
from accounts.services import people, roles
from llmflow.core import config
from tests.accounts.identity.test_sso import Browser, block, reason
from tests.accounts.scim.people import person
from tests.accounts.scim.provider import Provider, op, refusal, scim_block
from tests.support.accounts import OPERATOR


@pytest.fixture
def idp(cast, configure, provider, tmp_path):
    mapping = 'map {\nvalue = "lab"\nteam = "nlp"\n}'
    jwt = f'jwt {{\nissuer = "{provider.issuer}"\naudience = "llmflow"\n{mapping}\n}}'
    configure(block(provider), jwt, scim_block(tmp_path))
    return Provider()


@pytest.fixture
def browser(idp, provider):
    return Browser(provider)


@pytest.fixture
def call(idp, provider):
    return lambda **claims: synthetic_keys.caller_for(config.current().jwt, provider.claims(**claims))


def earlier():
    return int(time.time()) - 30


def test_a_session_outlasts_a_rename_but_not_a_deactivation(idp, browser):
    ada = f"Users/{idp.user('ADA')}"
    browser.sign_in()
    idp.change(ada, op("replace", "userName", "lovelace"))
    assert browser.who["user"] == "lovelace"
    idp.change(ada, op("replace", "active", False))
    assert "disabled by the identity provider" in reason(Browser(browser.provider).sign_in())
    idp.change(ada, op("replace", "active", True))
    assert browser.who is None


@pytest.mark.parametrize("iat", [earlier, lambda: None])
def test_a_token_from_before_a_rename_makes_no_second_person(idp, call, iat):
    idp.change(f"Users/{idp.user('Ada')}", op("replace", "userName", "lovelace"))
    with pytest.raises(SignInRefused, match="given up"):
        call(iat=iat())
    assert not User.objects.named("ada").exists()
    assert call(preferred_username="lovelace").user_id == person("lovelace").pk


def test_a_change_of_case_gives_up_no_name(idp, call):
    idp.change(f"Users/{idp.user('ada')}", op("replace", "userName", "Ada"))
    assert call(iat=earlier()).user_id == person("ada").pk


@pytest.mark.parametrize("had_called", [False, True])
def test_a_departed_persons_token_cannot_claim_the_next_holder_of_their_name(idp, call, had_called):
    first = idp.user("ada", externalId="ada")
    if had_called:
        call()
    idp.send("DELETE", f"Users/{first}")
    idp.user("ada", externalId="ada")
    with pytest.raises(SignInRefused, match="given up"):
        call(iat=earlier())
    assert call(sub="s-2").user_id == person("ada").pk
    with pytest.raises(SignInRefused, match="another account"):
        call()


@pytest.mark.parametrize("by_token", [False, True])
def test_an_account_that_returns_needs_no_admin_and_starts_afresh(idp, browser, call, by_token):
    first = idp.user("ada", externalId="00u1")
    roles.grant_role(OPERATOR, person("ada"), "proxy_admin")
    before = call()
    idp.send("DELETE", f"Users/{first}")
    idp.user("Ada", externalId="00u1")
    if not by_token:
        browser.sign_in()
        assert (browser.who["user"], browser.roles) == ("Ada", ["team_admin"])
    after = call()
    assert after.key_id == before.key_id
    assert after.user_id == person("ada").pk != before.user_id


@pytest.mark.parametrize(("before", "after"), [("00u1", "00u2"), (None, None)])
def test_without_the_same_external_id_a_deleted_subject_stays_out(idp, browser, before, after):
    first = idp.user("ada", externalId=before)
    browser.sign_in()
    idp.send("DELETE", f"Users/{first}")
    idp.user("ada", externalId=after)
    assert "ada+deleted-" in reason(Browser(browser.provider).sign_in())


def test_returning_under_another_name_does_not_undo_an_admins_disabling(idp, call):
    first = idp.user("ada", externalId="00u1")
    call()
    people.disable_user(OPERATOR, person("ada"))
    idp.send("DELETE", f"Users/{first}")
    idp.user("lovelace", externalId="00u1")
    with pytest.raises(SignInRefused, match="disabled"):
        call(preferred_username="lovelace")


def test_an_admin_can_clear_the_way_for_a_rename_that_a_login_outran(idp, browser, master):
    ada, rename = f"Users/{idp.user('ada')}", op("replace", "userName", "lovelace")
    provisioned = person("ada")
    browser.sign_in(preferred_username="lovelace")
    assert refusal(idp.patch(ada, rename)) == (409, "uniqueness")
    master.delete("/admin/users/lovelace")
    idp.change(ada, rename)
    master.delete(f"/admin/users/{User.objects.get(name__startswith='lovelace+deleted-')}/identities")
    browser.sign_in(preferred_username="lovelace")
    assert person(browser.who["user"]) == provisioned
