"""These say most on PostgreSQL, since SQLite runs one writer at a time anyway."""

import asyncio
import threading

from accounts import audit
from accounts.actor import Actor
from accounts.models import AuditEntry, Key, Team, User
from accounts.services import people, roles, tokens, tree
from accounts.services.keys import create_key
from llmflow.core.db.queries import run_query
from tests.support.accounts import OPERATOR, make_key


async def test_racing_admins_leave_no_live_key_in_a_disabled_team_and_no_name_twice(start_gateway):
    await start_gateway()
    calls = [make_key] * 3 + [lambda: tree.disable_team(OPERATOR, Team.objects.get(name="nlp"))]
    calls += [make_key] * 4 + [lambda: people.create_user(OPERATOR, "twin")] * 4
    results = await asyncio.gather(*map(run_query, calls), return_exceptions=True)
    assert sorted(type(result).__name__ for result in results[-4:]) == ["User", *["ValidationError"] * 3]
    assert await run_query(Key.objects.live().count) == 0
    assert (await run_query(audit.verify)).number > 5


def token_for(name, role, team=None):
    user = people.create_user(OPERATOR, name)
    roles.grant_role(OPERATOR, user, role, team and Team.objects.get(name=team))
    return tokens.create_token(OPERATOR, user)[1]


async def test_two_admins_who_disable_each_other_leave_one(start_gateway, monkeypatch):
    gateway = await start_gateway()
    secrets = {name: await run_query(token_for, name, "proxy_admin") for name in ("ann", "bob")}
    both_authenticated, disable_user = threading.Barrier(2), people.disable_user
    monkeypatch.setattr(
        people, "disable_user", lambda *args: (both_authenticated.wait(30), disable_user(*args))
    )
    replies = await asyncio.gather(
        gateway.request("DELETE", "/admin/users/bob", key=secrets["ann"]),
        gateway.request("DELETE", "/admin/users/ann", key=secrets["bob"]),
    )
    assert sorted(reply.status for reply in replies) == [204, 403]
    assert await run_query(User.objects.filter(disabled_at=None).count) == 1


async def test_a_lead_makes_no_key_after_the_entry_that_disables_them(start_gateway):
    await start_gateway()
    await run_query(token_for, "lead", "team_admin", "nlp")
    lead = await run_query(lambda: Actor.for_user(User.objects.get(name="lead")))

    def create():
        return create_key(lead, team=Team.objects.get(name="nlp"))

    calls = (
        [create] * 3 + [lambda: people.disable_user(OPERATOR, User.objects.get(name="lead"))] + [create] * 6
    )
    results = await asyncio.gather(*map(run_query, calls), return_exceptions=True)
    results += await asyncio.gather(run_query(create), return_exceptions=True)
    assert {type(result).__name__ for result in results} <= {"tuple", "NoneType", "PermissionDenied"}
    assert (
        await run_query(
            AuditEntry.objects.exclude(action="token.revoked").exclude(action="user.role_removed").latest,
            "number",
        )
    ).action == "user.disabled"
