import asyncio
import time

import jwt
import pytest
from django.apps import apps
from django.db import OperationalError
from django.db.backends.utils import CursorWrapper

from accounts.changes import Change
from accounts.models import Address
from accounts.services import offboarding
from llmflow.core.db.queries import run_query
from proxy.auth import front_ends
from tests.support.accounts import OPERATOR, make_cast
from tests.support.clock import Clock, eventually
from tests.support.configuration import model, pool
from tests.support.engine import after
from tests.support.slots import Slots
from tests.support.usage import put_budget

INSIDER, OUTSIDER, STRANGER = "member@north.example", "other_member@south.example", "visitor@home.example"


def add_people():
    cast = make_cast()
    for user, address in ((cast.member, INSIDER), (cast.other_member, OUTSIDER)):
        Address.objects.create(user=user, address=address, source="mail")
    return cast


def named(address):
    return {"x-openwebui-user-email": address}


@pytest.fixture
async def site(start_gateway, engine):
    """A gateway whose key, in team nlp, is a front end's for everyone."""
    models = [model(engine.url, name=name, upstream="max_active = 4") for name in ("chat", "coder")]
    site = await start_gateway(pool(), *models, clock=(clock := Clock()))
    site.clock, site.cast = clock, await run_query(add_people)
    made = (await site.admin("POST", "keys", {"team": "nlp", "acts_for_users": True})).json()
    site.plain_key, site.key, site.path = site.key, made["key"], f"keys/{made['id']}"
    return site


async def statuses(site, *addresses, **fields):
    return [(await site.chat(headers=named(address), **fields)).status for address in addresses]


async def test_people_count_in_their_own_team_and_cache_and_a_strangers_address_is_stored_nowhere(
    site, engine, tmp_path
):
    addresses = [INSIDER, INSIDER.upper(), OUTSIDER, STRANGER, "another@home.example", ""]
    assert await statuses(site, *addresses) == [200] * 6
    await site.chat(key=site.plain_key, headers=named(OUTSIDER))
    await site.chat(key=await site.new_key(owner=site.cast.member))
    spooled = b"".join(file.read_bytes() for file in (tmp_path / "data" / "spool").iterdir())
    member, nobody = ("north", "nlp", site.cast.member.pk), ("north", "nlp", 0)
    assert [(each.org, each.team, each.user_id) for each in await site.records()] == [
        *(member, member, ("south", "chem", site.cast.other_member.pk)),
        *(nobody, nobody, nobody, nobody, member),
    ]
    salts = [call.body["cache_salt"] for call in engine.received]
    assert salts[0] == salts[1] and len(set(salts)) == 7
    stored = await run_query(lambda: str([list(table._base_manager.values()) for table in apps.get_models()]))
    for text in (stored, spooled.decode("latin-1")):
        assert "unknown-" in text and "home.example" not in text


async def test_each_person_has_their_own_limits_and_budget_under_the_keys(site):
    await site.admin("PUT", "teams/nlp/member-limits", {"rpm": 1})
    await site.admin("PATCH", site.path, {"rpm": 4})
    barred = {"kind": "user", "name": "chem/other_member", "period": "day", "max_cost": 0}
    await site.admin("PUT", "budgets", barred)
    assert (await site.chat(headers=named(OUTSIDER))).error["code"] == "insufficient_quota"
    assert await statuses(site, INSIDER, INSIDER, STRANGER, STRANGER) == [200, 429, 200, 429]
    assert (await site.chat(key=await site.new_key(owner=site.cast.member))).status == 429
    assert await statuses(site, "a@home.example", "b@home.example", "c@home.example") == [200, 200, 429]


async def test_each_stranger_has_the_teams_default_budget_to_themselves(site):
    await put_budget(site, 0.00001, kind="members")
    assert await statuses(site, STRANGER, STRANGER, "another@home.example") == [200, 429, 200]


async def test_while_the_database_is_down_only_those_whom_a_change_may_concern_are_refused(site, monkeypatch):
    def fail(*arguments):
        raise OperationalError("the database is down")

    await statuses(site, INSIDER)
    with monkeypatch.context() as patch:
        patch.setattr(CursorWrapper, "execute", fail)
        assert await statuses(site, OUTSIDER, STRANGER) == [200, 200]
        site.gateway.authenticator.invalidate(Change("user", str(site.cast.other_member.pk)))
        assert await statuses(site, OUTSIDER, STRANGER, INSIDER) == [503, 503, 200]


async def test_the_lists_of_the_keys_team_and_of_the_persons_both_hold(site):
    await site.admin("PUT", "teams/chem/models", {"models": ["coder"]})
    assert await statuses(site, INSIDER, OUTSIDER) == [200, 404]
    assert await statuses(site, OUTSIDER, model="coder") == [200]
    await site.admin("PUT", "teams/nlp/models", {"models": ["chat"]})
    assert await statuses(site, OUTSIDER) + await statuses(site, OUTSIDER, model="coder") == [404, 404]
    await site.admin("PUT", "allowlists", {"kind": "org", "name": "south", "cidrs": ["192.0.2.0/24"]})
    assert await statuses(site, INSIDER, OUTSIDER) == [200, 403]


@pytest.mark.parametrize(
    ("ending", "reach"), [("disabled", "gateway"), ("offboarded", "gateway"), ("disabled", "team")]
)
async def test_a_leaver_loses_their_open_request_and_is_not_let_in_as_a_stranger(site, engine, ending, reach):
    await site.admin("PATCH", site.path, {"acts_for_users": True, "acts_within": reach})
    engine.reply = after(gate := asyncio.Event())
    theirs, others = site.chat(headers=named(OUTSIDER)), site.chat(headers=named(INSIDER))
    await eventually(lambda: len(engine.received) == 2)
    if ending == "disabled":
        await site.admin("DELETE", "users/other_member")
    else:
        await run_query(offboarding.offboard, OPERATOR, site.cast.other_member, site.cast.south)
    assert (await site.chat(headers=named(OUTSIDER))).error["code"] == "user_disabled"
    assert (await theirs).status == 401
    gate.set()
    assert (await others).status == 200


async def test_with_a_signing_secret_only_a_token_that_it_signed_names_someone(site):
    def token(secret, **claims):
        claims = {"email": INSIDER, "iss": "open-webui", "exp": time.time() + 300} | claims
        signed = jwt.encode(
            {name: value for name, value in claims.items() if value}, secret, secret and "HS256"
        )
        return {"x-openwebui-user-jwt": signed}

    assert "no signing secret" in (await site.chat(headers=token("a" * 32))).error["message"]
    old, secret = [
        (await site.admin("POST", f"{site.path}/signing-secret")).json()["signing_secret"] for _ in range(2)
    ]
    for headers, cause in [
        (named(INSIDER), "no plain header"),
        (token(old), "not signed with"),
        (token(None), "must be an HS256"),
        (token(secret, exp=time.time() - 90), "clock"),
        (token(secret, exp=None), '"exp"'),
        (token(secret, iss="other"), "issued by"),
        (token(secret, email=7), "one e-mail address"),
        (token(secret, email="{{LIBRECHAT_USER_EMAIL}}"), "one e-mail address"),
        (token(secret, email=f"{INSIDER},{OUTSIDER}"), "one e-mail address"),
    ]:
        assert cause in (await site.chat(headers=headers)).error["message"]
    assert (await site.get("/v1/models")).status == 200
    assert (await site.chat(headers=token(secret) | named(OUTSIDER))).status == 200
    assert (await site.records())[-1].user_id == site.cast.member.pk


async def test_strangers_are_bounded_and_known_people_are_not_among_them(site, monkeypatch):
    monkeypatch.setattr(front_ends, "MAX_UNKNOWN_PEOPLE", 1)
    assert await statuses(site, STRANGER, "late@home.example", STRANGER, INSIDER) == [200, 429, 200, 200]
    site.clock.advance(front_ends.UNKNOWN_SECONDS)
    assert await statuses(site, "late@home.example") == [200]


async def test_nobody_waits_for_a_query_even_with_their_first_call_after_a_long_pause(site, monkeypatch):
    monkeypatch.setattr(front_ends, "PAGE_SIZE", 2)
    await statuses(site, INSIDER)
    await run_query(lambda: Address.objects.create(user=site.cast.team_admin, address="new@north.example"))
    site.clock.advance(3600)
    await site.gateway.authenticator.renew_keys()
    await site.gateway.authenticator.front_ends.refresh()
    with monkeypatch.context() as patch:
        patch.setattr(CursorWrapper, "execute", lambda *arguments: 1 / 0)
        assert await statuses(site, OUTSIDER, "new@north.example", STRANGER) == [200] * 3
    people = [site.cast.other_member.pk, site.cast.team_admin.pk, 0]
    assert [record.user_id for record in await site.records()][1:] == people


@pytest.mark.parametrize(
    ("flooder", "other"), [(INSIDER, STRANGER), (STRANGER, "quiet@home.example"), (STRANGER, INSIDER)]
)
async def test_one_persons_flood_delays_another_by_one_turnover(site, engine, flooder, other):
    engine.reply = slots = Slots(4)
    for _ in range(20):
        site.chat(headers=named(flooder), user="flood")
    await slots.filled()
    site.chat(headers=named(other), user="other")
    await eventually(lambda: site.metric("llmflow_queue_depth") == 17)
    assert await slots.turn_over() == "other"
