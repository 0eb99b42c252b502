import io
from datetime import timedelta

import pytest
import time_machine
from django.core.exceptions import PermissionDenied
from django.core.management import CommandError, call_command
from django.http import HttpResponse
from django.test import RequestFactory
from django.utils import timezone

from accounts import change_rates, credentials
from accounts.identity import session_store, sessions
from accounts.identity.models import LoginLink, Session
from accounts.identity.refusals import SignInRefused
from accounts.models import AuditEntry
from accounts.roles import ScopedRole
from accounts.services import people, roles, tokens
from tests.support.accounts import OPERATOR
from tests.support.configuration import MASTER_KEY

HTTPS = 'public_url = "https://llm.example"'


class Visitor:
    """Calls the session functions as a view would, and keeps the cookies as a browser would."""

    def __init__(self):
        self.factory = RequestFactory(headers={"host": "127.0.0.1:8080"})
        self.cookies = self.factory.cookies

    def request(self, method="post", data=None, **headers):
        request = getattr(self.factory, method)("/", data, headers=headers)
        request.request_id, request.client_address = "req_1", None
        return request

    def call(self, function, *arguments, **headers):
        response = HttpResponse()
        function(self.request(**headers), response, *arguments)
        self.cookies.update(response.cookies)
        return self.who

    @property
    def who(self):
        return sessions.current(self.request("get"))


@pytest.fixture
def visitor(cast):
    return Visitor()


def later(**delay):
    return time_machine.travel(timezone.now() + timedelta(**delay))


def test_a_token_signs_in_with_the_roles_of_the_moment(visitor, cast):
    visitor.call(sessions.sign_in, f" {tokens.create_token(OPERATOR, cast.member)[1]}\n")
    assert visitor.who.actor.roles == {ScopedRole("member", team="nlp")}
    roles.remove_role(OPERATOR, cast.member, "member", cast.nlp)
    assert visitor.who.actor.roles == set()


def test_a_session_ends_with_its_token(visitor, cast):
    token, secret = tokens.create_token(OPERATOR, cast.member)
    visitor.call(sessions.sign_in, secret)
    tokens.revoke_token(OPERATOR, token)
    assert visitor.who is None


def test_a_session_ends_when_the_master_key_changes(visitor, tmp_path):
    visitor.call(sessions.sign_in, MASTER_KEY)
    assert visitor.who.actor.roles == {ScopedRole("proxy_admin")}
    (tmp_path / "master.key").write_text("another")
    assert visitor.who is None


def test_reactivating_a_person_revives_neither_session_nor_link(visitor, cast):
    visitor.call(sessions.redeem_link, session_store.create_login_link(OPERATOR, cast.member))
    unused = session_store.create_login_link(OPERATOR, cast.member)
    assert visitor.who.actor.user == cast.member
    people.deactivate_user(OPERATOR, cast.member)
    people.reactivate_user(OPERATOR, cast.member)
    assert visitor.who is None
    with pytest.raises(SignInRefused):
        visitor.call(sessions.redeem_link, unused)


def test_expired_sessions_and_links_stop_working_and_are_purged(visitor):
    visitor.call(sessions.sign_in, MASTER_KEY)
    link = session_store.create_login_link(OPERATOR)
    with later(minutes=11), pytest.raises(SignInRefused, match="expired"):
        visitor.call(sessions.redeem_link, link)
    with later(hours=8, seconds=1):
        assert visitor.who is None
        Visitor().call(sessions.sign_in, MASTER_KEY)
    assert (Session.objects.count(), LoginLink.objects.count()) == (1, 0)


def test_one_sign_in_too_many_ends_the_oldest_session(cast, monkeypatch):
    monkeypatch.setattr(session_store, "MAX_SESSIONS", 2)
    visitors = [Visitor() for _ in range(3)]
    for visitor in visitors:
        visitor.call(sessions.sign_in, MASTER_KEY)
    assert [visitor.who is not None for visitor in visitors] == [False, True, True]


def test_signing_in_again_or_out_ends_the_session_on_the_server_and_is_audited(visitor):
    visitor.call(sessions.sign_in, MASTER_KEY)
    visitor.call(sessions.sign_in, MASTER_KEY)
    assert Session.objects.count() == 1
    assert visitor.call(sessions.sign_out) is None
    assert not Session.objects.exists()
    entries = AuditEntry.objects.filter(actor="master key").order_by("number")
    assert [entry.action for entry in entries] == ["operator.signed_in"] * 2 + ["operator.signed_out"] * 2


def test_the_cookie_is_bound_to_the_host_and_stored_as_a_hash(visitor, configure):
    configure(HTTPS)
    visitor.call(sessions.sign_in, MASTER_KEY)
    cookie = visitor.cookies.pop("__Host-llmflow-session")
    assert [cookie[name] for name in ("secure", "httponly", "samesite", "path")] == [True, True, "Lax", "/"]
    assert Session.objects.get().pk == credentials.digest(cookie.value)
    # A neighbouring host could have planted this one.
    visitor.cookies["llmflow-session"] = cookie.value
    assert visitor.who is None


def test_the_cookie_is_secure_unless_the_browser_speaks_plain_http(visitor):
    visitor.call(sessions.sign_in, MASTER_KEY)
    assert not visitor.cookies["llmflow-session"]["secure"]
    visitor.call(sessions.sign_in, MASTER_KEY, x_forwarded_proto="https")
    assert visitor.cookies["__Host-llmflow-session"]["secure"] and visitor.who


def test_failed_sign_ins_count_against_the_network_and_lock_nobody_out(visitor, configure):
    configure("auth_failures_per_minute = 2")
    for function, secret, reason in [
        (sessions.sign_in, "llmf-abc", "API key"),
        (sessions.redeem_link, "guess", "expired"),
        (sessions.sign_in, "guess again", "Too many"),
    ]:
        with pytest.raises(SignInRefused, match=reason):
            visitor.call(function, secret)
    assert visitor.call(sessions.sign_in, MASTER_KEY).method == "master_key"
    assert visitor.call(sessions.redeem_link, session_store.create_login_link(OPERATOR)).method == "link"


def test_sign_ins_with_a_token_count_as_changes_and_not_as_failures(visitor, cast, configure, monkeypatch):
    configure("auth_failures_per_minute = 1")
    monkeypatch.setattr(change_rates, "MEMBER_RATE", change_rates.Rate(1, 1))
    _, secret = tokens.create_token(OPERATOR, cast.member)
    visitor.call(sessions.sign_in, secret)
    for _ in range(2):
        with pytest.raises(SignInRefused, match="too many changes"):
            visitor.call(sessions.sign_in, secret)


def test_a_write_needs_the_token_in_a_header_or_a_field(visitor):
    who = visitor.call(sessions.sign_in, MASTER_KEY)
    sessions.check_csrf(visitor.request(x_csrf_token=who.csrf_token, origin="http://127.0.0.1:8080"), who)
    sessions.check_csrf(visitor.request(data={"csrf_token": who.csrf_token}), who)
    for offered in ("", "é", Visitor().call(sessions.sign_in, MASTER_KEY).csrf_token):
        with pytest.raises(PermissionDenied, match="CSRF"):
            sessions.check_csrf(visitor.request(data={"csrf_token": offered}), who)


@pytest.mark.parametrize(
    "headers",
    [
        {"sec_fetch_site": "cross-site"},
        {"sec_fetch_site": "same-site"},
        {"origin": "https://llm.example.other.example"},
        {"origin": "http://llm.example"},
        {"origin": "null"},
    ],
)
def test_another_site_can_neither_write_nor_sign_a_visitor_in(visitor, configure, headers):
    configure(HTTPS)
    who = visitor.call(sessions.sign_in, MASTER_KEY, origin="https://llm.example")
    with pytest.raises(PermissionDenied, match="another site"):
        sessions.check_csrf(visitor.request(x_csrf_token=who.csrf_token, **headers), who)
    with pytest.raises(SignInRefused, match="another site"):
        visitor.call(sessions.sign_in, MASTER_KEY, **headers)


@pytest.mark.parametrize(
    ("origin", "accepted"), [("http://127.0.0.1:8080", True), ("http://127.0.0.1:9090", False), ("", False)]
)
def test_a_socket_has_the_session_only_from_our_own_origin(visitor, origin, accepted):
    visitor.call(sessions.sign_in, MASTER_KEY)
    headers = visitor.request(origin=origin).headers
    scope = {"headers": [(name.lower().encode(), value.encode()) for name, value in headers.items()]}
    assert (sessions.of_socket(scope) is not None) == accepted


@pytest.mark.parametrize(
    ("setting", "user", "base", "name"),
    [
        ('listen = ":9000"', [], "http://127.0.0.1:9000", "operator"),
        (HTTPS, ["MEMBER"], "https://llm.example", "member"),
    ],
)
def test_the_command_prints_a_link_that_works_once(visitor, configure, setting, user, base, name):
    configure(setting)
    call_command("login_link", *user, stdout=(printed := io.StringIO()))
    start, secret = printed.getvalue().strip().split("/console/link/")
    assert start == base
    assert visitor.call(sessions.redeem_link, secret).actor.name == name
    with pytest.raises(SignInRefused, match="has been used"):
        visitor.call(sessions.redeem_link, secret)


def test_the_command_refuses_someone_unknown_or_disabled(cast):
    people.disable_user(OPERATOR, cast.member)
    for name, reason in [("nobody", "no user"), ("", "no user"), ("member", "disabled")]:
        with pytest.raises(CommandError, match=reason):
            call_command("login_link", name)
