"""Keys that depend on the identity provider's groups."""

import importlib
from datetime import timedelta
from types import SimpleNamespace

import pytest
import time_machine
from aiosmtpd.controller import Controller
from django.apps import apps
from django.db import connection
from django.utils import timezone

from accounts import audit
from accounts.actor import Actor
from accounts.identity import synthetic_keys
from accounts.identity.refusals import SignInRefused
from accounts.models import AdminToken, AuditEntry, Key, ProviderGroups, RoleBinding, User
from accounts.scim.reconcile import reconcile_all
from accounts.services import keys, people, roles, tokens, upkeep
from llmflow.core import config
from tests.accounts.identity.test_sso import Browser, block
from tests.accounts.scim.provider import Provider, listed, op, scim_block
from tests.support.access import LAPSED, NO_ROLE, refusal_of
from tests.support.accounts import OPERATOR, make_key
from tests.support.mail import send_waiting
from tests.support.processes import free_port

LAB = 'role {\nvalue = "lab"\nrole = "member"\nteam = "nlp"\n}'


def jwt_block(provider, extra=""):
    mapping = 'map {\nvalue = "lab"\nteam = "nlp"\n}'
    return f'jwt {{\nissuer = "{provider.issuer}"\naudience = "llmflow"\n{extra}\n{mapping}\n}}'


def use_token(provider, **claims):
    return synthetic_keys.caller_for(config.current().jwt, provider.claims(**claims))


def new_key(browser):
    headers = {"x-csrf-token": browser.who["csrf_token"]}
    return browser.post("/admin/keys", {"team": "nlp"}, format="json", headers=headers).json()["key"]


def days_later(days):
    return time_machine.travel(timezone.now() + timedelta(days=days))


@pytest.fixture
def ada(cast, configure, provider):
    """A browser in which a member by group has made a key."""
    configure(block(provider, LAB), jwt_block(provider))
    browser = Browser(provider)
    browser.sign_in(email="ada@north.example", email_verified=True)
    browser.key = new_key(browser)
    return browser


def test_a_sign_in_without_the_group_suspends_the_key_and_strips_open_sessions(ada, provider):
    assert Browser(provider).sign_in(groups=[]).status_code == 403
    assert NO_ROLE in refusal_of(ada.key)
    assert ada.roles == []
    ada.sign_in()
    assert not refusal_of(ada.key)


def test_a_session_that_loses_its_group_while_waiting_for_the_lock_makes_no_key(ada, monkeypatch):
    headers, lock_head = {"x-csrf-token": ada.who["csrf_token"]}, audit.lock_head
    sessions = User.objects.get(name="ada").sessions
    monkeypatch.setattr(audit, "lock_head", lambda: (sessions.update(claims={}), lock_head())[1])
    assert ada.post("/admin/keys", {"team": "nlp"}, format="json", headers=headers).status_code == 403


def test_groups_that_did_not_arrive_are_neither_lost_nor_renewed(ada, provider):
    lapses_at = Key.objects.get().lapses_at
    with days_later(5):
        ada.sign_in(groups=None, hasgroups=True)
        provider.down.add("userinfo")
        ada.sign_in(groups=None)
    assert not refusal_of(ada.key)
    assert Key.objects.get().lapses_at == lapses_at


def test_the_key_follows_its_block_out_of_the_file_and_back(ada, configure, provider):
    for roles_in_file, refusal in [("", NO_ROLE), (LAB, "")]:
        configure(block(provider, roles_in_file))
        upkeep.review_access()
        assert refusal in refusal_of(ada.key) if refusal else not refusal_of(ada.key)


def test_scim_taking_the_role_away_outweighs_an_older_sign_in(cast, configure, provider, tmp_path):
    configure(block(provider, LAB), jwt_block(provider), scim_block(tmp_path))
    idp, browser = Provider(), Browser(provider)
    group = idp.group("Lab NLP", ada := idp.user("ada"))
    browser.sign_in()
    use_token(provider)
    secret = new_key(browser)
    idp.change(f"Groups/{group}", op("replace", "displayName", "Lab NLP Leads"))
    assert not AuditEntry.objects.filter(action="key.suspended").exists()
    idp.change(f"Groups/{group}", op("remove", "members", listed(ada)))
    assert NO_ROLE in refusal_of(secret)
    idp.group("Lab NLP", ada)
    assert not refusal_of(secret)


def test_a_scim_group_that_is_emptied_and_refilled_leaves_the_key_working(cast, configure, tmp_path):
    configure(scim_block(tmp_path))
    idp = Provider()
    group = idp.group("Lab NLP", ada := idp.user("ada"))
    _, secret = make_key(owner=User.objects.get(name="ada"))
    empty, refill = op("remove", "members"), op("add", "members", listed(ada))
    idp.change(f"Groups/{group}", empty, refill)
    assert not AuditEntry.objects.filter(action="key.suspended").exists()
    idp.change(f"Groups/{group}", empty)
    assert NO_ROLE in refusal_of(secret)
    idp.change(f"Groups/{group}", refill)
    assert not refusal_of(secret)


def test_removing_a_scim_block_leaves_the_groups_of_a_sign_in(cast, configure, provider, tmp_path):
    configure(block(provider, LAB), scim_block(tmp_path))
    idp, browser = Provider(), Browser(provider)
    idp.group("Lab NLP", idp.user("ada"))
    browser.sign_in()
    secret = new_key(browser)
    reconcile_all(configure(block(provider, LAB)))
    assert not RoleBinding.objects.filter(user__name="ada").exists()
    assert not refusal_of(secret)


def test_scim_taking_a_viewers_role_leaves_the_membership_of_a_jwt_map(cast, configure, provider, tmp_path):
    readers = 'group "Readers" {\nteam = "nlp"\nrole = "viewer"\n}'
    configure(jwt_block(provider), scim_block(tmp_path, readers))
    idp = Provider()
    group = idp.group("Readers", idp.user("ada"))
    use_token(provider)
    _, secret = make_key(owner=User.objects.get(name="ada"))
    idp.change(f"Groups/{group}", op("remove", "members"))
    assert not RoleBinding.objects.filter(user__name="ada").exists()
    assert not refusal_of(secret)


@pytest.mark.parametrize(("groups", "is_suspended"), [(["class"], True), (["class", "lab"], False)])
def test_a_key_stops_with_its_jwt_map_though_another_names_the_team(
    cast, configure, provider, groups, is_suspended
):
    class_role = LAB.replace("lab", "class")
    configure(jwt_block(provider, 'map {\nvalue = "class"\nteam = "nlp"\n}'))
    use_token(provider, groups=groups)
    _, secret = make_key(owner=User.objects.get(name="ada"))
    # A token's groups count for `map` blocks alone.
    configure(jwt_block(provider), block(provider, class_role))
    upkeep.review_access()
    assert (NO_ROLE in refusal_of(secret)) == is_suspended


def test_a_sign_in_leaves_the_groups_of_a_token(ada, configure, provider):
    use_token(provider)
    ada.sign_in(groups=[])
    assert not refusal_of(ada.key)
    configure(block(provider, LAB), jwt_block(provider).replace('"lab"', '"staff"'))
    upkeep.review_access()
    assert NO_ROLE in refusal_of(ada.key)


def test_the_key_lapses_after_90_days_with_one_notice_and_the_next_sign_in_resumes_it(
    ada, configure, provider
):
    received, port = [], free_port()

    async def keep(server, session, envelope):
        received.append(envelope)
        return "250 OK"

    smtp = f'server = "127.0.0.1:{port}"\nfrom = "gw@north.example"\nto = ["ops@north.example"]'
    configure(block(provider, LAB), f"alerts {{\nsmtp {{\n{smtp}\n}}\n}}")
    with days_later(77):
        upkeep.give_notices()
        send_waiting()
    relay = Controller(SimpleNamespace(handle_DATA=keep), "127.0.0.1", port)
    relay.start()
    try:
        for days, mails in [(75, 0), (77.1, 1), (89.9, 1)]:
            with days_later(days):
                upkeep.review_access()
                upkeep.give_notices()
                send_waiting()
            assert (len(received), refusal_of(ada.key)) == (mails, "")
    finally:
        relay.stop()
    assert received[0].rcpt_tos == ["ada@north.example"]
    assert Key.objects.get().id.encode() in received[0].content
    assert AuditEntry.objects.get(action="user.lapse_announced").team == "nlp"
    with days_later(91):
        upkeep.review_access()
        assert LAPSED in refusal_of(ada.key)
        ada.sign_in()
        upkeep.review_access()
        assert not refusal_of(ada.key)


@pytest.mark.parametrize("takes_utf8", [True, False])
def test_a_notice_goes_to_an_address_in_any_script_and_a_refusal_holds_up_no_other(
    ada, configure, provider, takes_utf8
):
    for name in ("zoë", "gone"):
        (browser := Browser(provider)).sign_in(
            sub=name, preferred_username=name, email=f"{name}@north.example", email_verified=True
        )
        new_key(browser)
    received, port = [], free_port()

    async def check(server, session, envelope, address, options):
        envelope.rcpt_tos.append(address)
        return "550 No such user" if address.startswith("gone") else "250 OK"

    async def keep(server, session, envelope):
        received.extend(envelope.rcpt_tos)
        return "250 OK"

    smtp = f'server = "127.0.0.1:{port}"\nfrom = "gw@north.example"\nto = ["ops@north.example"]'
    configure(block(provider, LAB), f"alerts {{\nsmtp {{\n{smtp}\n}}\n}}")
    handler = SimpleNamespace(handle_RCPT=check, handle_DATA=keep)
    (relay := Controller(handler, "127.0.0.1", port, enable_SMTPUTF8=takes_utf8)).start()
    try:
        with days_later(77):
            upkeep.give_notices()
            send_waiting()
    finally:
        relay.stop()
    assert sorted(received) == ["ada@north.example", "zoë@north.example"][: 1 + takes_utf8]
    assert AuditEntry.objects.filter(action="user.lapse_announced").count() == 3


def test_a_stored_role_keeps_the_key_from_lapsing(ada, cast):
    roles.grant_role(OPERATOR, User.objects.get(name="ada"), "member", cast.nlp)
    with days_later(91):
        upkeep.review_access()
    assert not refusal_of(ada.key)


def test_a_key_of_someone_whom_a_jwt_map_places_follows_their_tokens(cast, configure, provider):
    configure(jwt_block(provider))
    use_token(provider)
    _, secret = make_key(owner=User.objects.get(name="ada"))
    with pytest.raises(SignInRefused):
        use_token(provider, groups=[])
    assert NO_ROLE in refusal_of(secret)
    assert not use_token(provider).why_suspended
    assert not refusal_of(secret)


def test_a_zero_in_the_file_lifts_nobodys_limit(cast, configure, provider):
    for limit in ("rpm = 60", "rpm = 0"):
        configure(jwt_block(provider, limit))
        assert use_token(provider).limits.rpm == 60


def test_the_upgrade_suspends_only_the_keys_of_those_who_had_lost_their_role(ada, cast, provider):
    def own_key(user):
        return keys.create_key(Actor.for_user(user), team=cast.nlp, owner=user)[1]

    left_group = Browser(provider)
    left_group.sign_in(sub="s-2", preferred_username="bob")
    lost = [new_key(left_group), own_key(cast.member), make_key(owner=cast.team_admin)[1]]
    left_group.sign_in(sub="s-2", preferred_username="bob", groups=[])
    use_token(provider, sub="s-3", preferred_username="mapped")
    Key.objects.filter(secret_hash=None).update(last_used_at=timezone.now())
    mapped = User.objects.get(name="mapped")
    roles.grant_role(OPERATOR, mapped, "member", cast.nlp)
    kept = [ada.key, own_key(mapped), own_key(cast.org_admin), make_key(owner=cast.other_member)[1]]
    for held in RoleBinding.objects.filter(team__isnull=False):
        roles.remove_role(OPERATOR, held.user, held.role, held.team)
    people.rename_user(OPERATOR, cast.team_admin, "renamed")
    tokens.create_token(Actor.for_user(cast.proxy_admin), cast.member)

    # As a release left it: only the audit log knows.
    ProviderGroups.objects.all().delete()
    Key.objects.update(required_access=0, role_problem="", lapses_at=None, secret_given_to=None)
    AdminToken.objects.update(created_by=None)
    migration = importlib.import_module("accounts.migrations.0004_fill_in_from_the_audit_log")
    with days_later(80):
        migration.fill_in(apps, SimpleNamespace(connection=connection))
    with days_later(93):
        upkeep.review_access()

    assert [NO_ROLE in refusal_of(secret) for secret in lost] == [True] * 3
    assert [refusal_of(secret) for secret in kept] == [""] * 4
    assert AdminToken.objects.get().created_by == cast.proxy_admin
    assert Key.objects.filter(secret_given_to=cast.org_admin).count() == 1
