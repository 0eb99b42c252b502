"""These say most on PostgreSQL, since SQLite runs one writer at a time anyway."""

import asyncio

from accounts import audit
from accounts.models import Key, Team
from accounts.services import people, tree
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
