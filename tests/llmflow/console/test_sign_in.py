from unittest.mock import Mock

import pytest
import time_machine
from django.db import OperationalError
from django.test import Client
from django.utils import timezone

from accounts.identity import session_store, sessions
from tests.llmflow.console.conftest import secret_in
from tests.support.configuration import MASTER_KEY


def test_signing_in_leads_back_to_the_page_that_was_asked_for(world, client):
    form = client.get("/console/keys?state=ended")["Location"]
    assert client.post(form, {"secret": MASTER_KEY})["Location"] == "/console/keys?state=ended"
    assert client.get("/console/keys").status_code == 200


@pytest.mark.parametrize(
    "elsewhere", ["https://elsewhere.example/console/", "//elsewhere.example", "/admin/keys"]
)
def test_signing_in_never_leads_out_of_the_console(world, client, elsewhere):
    response = client.post("/console/sign-in", {"secret": MASTER_KEY}, query_params={"next": elsewhere})
    assert response["Location"] == "/console/"


def test_single_sign_on_is_offered_where_it_is_configured(world, client, configure):
    link = 'href="/admin/login?next=/console/keys"'
    assert link not in client.get("/console/keys", follow=True).text
    addresses = 'issuer = "https://login.example"\nredirect_url = "https://gateway.example/admin/callback"'
    configure(f'sso {{\nclient_id = "llmflow"\n{addresses}\n}}')
    assert link in client.get("/console/keys", follow=True).text


def test_a_wrong_secret_is_refused_and_not_shown_again(world, client):
    response = client.post("/console/sign-in", {"secret": "llmf-mistaken"})
    assert response.status_code == 403
    assert "That is an API key" in response.text
    assert "mistaken" not in response.text


def test_a_link_survives_a_preview_and_then_works_once(world):
    link = secret_in(world.visit().post("people/member/link"))
    assert not Client().get(link).cookies
    member = Client()
    assert ">member</a>" in member.post(link, follow=True).text
    assert Client().post(link).status_code == 403


def test_a_double_click_on_a_links_button_is_one_click(world):
    link = secret_in(world.visit().post("people/member/link"))
    form, another = ({"showing": Client().get(link).context["showing"]} for _ in range(2))
    # The browser drops the first answer, and its cookie.
    Client().post(link, form)
    assert ">member</a>" in Client().post(link, form, follow=True).text
    assert world.member.sessions.count() == 1
    spent = Client().post(link, another)
    assert spent.status_code == 403 and "Ask whoever sent it" in spent.text
    with time_machine.travel(timezone.now() + sessions.DOUBLE_CLICK):
        assert Client().post(link, form).status_code == 403


def test_a_failure_is_logged_without_the_links_secret(world, client, monkeypatch, caplog):
    monkeypatch.setattr(session_store, "has_login_link", Mock(side_effect=OperationalError("it is down")))
    assert client.post("/console/link/unspent").status_code == 503
    assert "it is down" in caplog.text and "unspent" not in caplog.text


def test_signing_out_takes_a_post_and_ends_the_session(world):
    member = world.visit("member")
    member.get("sign-out")
    assert member.get("keys").status_code == 200
    cookies = {name: cookie.value for name, cookie in member.client.cookies.items()}
    assert "Signed out" in member.post("sign-out").text
    member.client.cookies.load(cookies)
    assert member.get("keys").status_code == 303


def test_a_script_whose_session_has_ended_is_not_given_the_sign_in_page(world, client):
    response = client.get("/console/keys?q=a", headers={"hx-request": "true"})
    assert (response.status_code, response["HX-Refresh"]) == (401, "true")
