import asyncio

import pytest

from accounts.database import run_query
from accounts.services import keys, restrictions
from tests.llmflow.console.conftest import Visitor
from tests.support.accounts import OPERATOR, make_cast, make_key
from tests.support.clock import eventually
from tests.support.engine import delta, stream, usage
from tests.support.gateway import CHAT
from tests.support.usage import put_budget


@pytest.fixture
async def lab(gateway):
    """The cast, a key of the member's, and `play`, which starts a call."""
    cast = await run_query(make_cast)
    cast.key, _ = await run_query(lambda: make_key(owner=cast.member))

    async def play(who="member", key=cast.key):
        visitor = await run_query(Visitor, getattr(cast, who))
        headers = {"cookie": visitor.cookie, "x-csrf-token": visitor.csrf_token, "authorization": ""}
        return gateway.post(f"/console/playground/{key}", CHAT | {"stream": True}, headers=headers)

    cast.play = play
    return cast


async def test_a_call_is_streamed_and_charged_to_the_chosen_key(gateway, lab):
    head, *events, end = (await (await lab.play())).events
    record = await gateway.record()
    assert "".join(event["choices"][0]["delta"]["content"] for event in events) == "word word end"
    assert (head, end) == ({"status": 200, "request_id": record.id}, "[DONE]")
    assert (record.key, record.user_id, record.cost) == (lab.key.id, lab.member.pk, 40_000)


async def test_only_a_keys_owner_or_an_unowned_keys_admins_may_charge_it(gateway, lab):
    shared, _ = await run_query(make_key)
    attempts = [
        ("team_admin", lab.key),
        ("proxy_admin", lab.key),
        ("member", shared),
        ("team_viewer", shared),
    ]
    for who, key in [*attempts, ("other_org_admin", shared)]:
        assert (await (await lab.play(who, key))).status == 404, who
    await (await lab.play("team_admin", shared))
    assert (await gateway.record()).key == shared.id


async def test_a_revoked_key_cannot_be_charged(lab):
    await run_query(keys.revoke_key, OPERATOR, lab.key)
    assert (await (await lab.play())).status == 404


async def test_limits_budgets_and_allowlists_all_apply(gateway, engine, lab):
    async def refusal():
        reply = await (await lab.play())
        return reply.events[0]["status"], reply.error["code"]

    await run_query(lambda: keys.edit_key(OPERATOR, lab.key, rpm=1))
    await (await lab.play())
    assert await refusal() == (429, "rate_limit_exceeded")
    await run_query(lambda: keys.edit_key(OPERATOR, lab.key, rpm=None))
    await put_budget(gateway, 0)
    assert await refusal() == (429, "insufficient_quota")
    await run_query(restrictions.set_allowlist, OPERATOR, lab.north, ["192.0.2.0/24"])
    assert await refusal() == (403, "network_not_allowed")
    assert len(engine.received) == 1


async def test_leaving_the_page_stops_the_engine_and_is_billed_so_far(gateway, engine, lab):
    engine.reply = stream(delta("first", counts=usage(10, 1)), asyncio.Event())
    reply = await lab.play()
    await reply.until(b"first")
    await reply.disconnect()
    (record,) = await eventually(gateway.records)
    assert (record.outcome, record.completion_tokens) == ("aborted", 1)
    await eventually(lambda: engine.cancelled == 1)
