import asyncio

import pytest
from django.db.backends.signals import connection_created

from accounts.models import Key
from accounts.services import keys, restrictions
from llmflow.core.db.queries import run_query
from tests.llmflow.console.conftest import Visitor
from tests.support.accounts import OPERATOR, make_cast, make_key
from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.engine import delta, stream, usage
from tests.support.gateway import CHAT
from tests.support.usage import put_budget


def call(gateway, visitor, key, **fields):
    headers = {"cookie": visitor.cookie, "x-csrf-token": visitor.csrf_token, "authorization": ""}
    return gateway.post(f"/console/playground/{key}", CHAT | {"stream": True, **fields}, headers=headers)


@pytest.fixture
async def lab(gateway):
    """The cast, a key of the member's, and `play`, which starts a call."""
    cast = await run_query(make_cast)
    cast.key, _ = await run_query(lambda: make_key(owner=cast.member))

    async def play(who="member", key=cast.key):
        return call(gateway, await run_query(Visitor, getattr(cast, who)), key)

    cast.play = play
    return cast


async def test_a_call_is_streamed_and_charged_to_the_chosen_key(gateway, lab):
    head, *events, end = (await (await lab.play())).events
    events = [event for event in events if "choices" in event]
    record = await gateway.record()
    assert "".join(event["choices"][0]["delta"]["content"] for event in events) == "word word end"
    assert (head, end) == ({"request_id": record.id, "is_queued": False}, "[DONE]")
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


async def test_neither_a_revoked_nor_a_synthetic_key_can_be_charged(lab):
    synthetic = await run_query(lambda: Key.objects.create(id="jwt-1", team=lab.nlp, owner=lab.member))
    assert (await (await lab.play(key=synthetic))).status == 404
    await run_query(keys.revoke_key, OPERATOR, lab.key)
    assert (await (await lab.play())).status == 404


async def test_limits_budgets_and_allowlists_all_apply(gateway, engine, lab):
    async def refusal():
        return (await (await lab.play())).error["code"]

    await run_query(lambda: keys.edit_key(OPERATOR, lab.key, rpm=1))
    await (await lab.play())
    assert await refusal() == "rate_limit_exceeded"
    await run_query(lambda: keys.edit_key(OPERATOR, lab.key, rpm=None))
    await put_budget(gateway, 0)
    assert await refusal() == "insufficient_quota"
    await run_query(restrictions.set_allowlist, OPERATOR, lab.north, ["192.0.2.0/24"])
    assert await refusal() == "network_not_allowed"
    assert len(engine.received) == 1


async def test_a_call_holds_no_database_connection_while_it_streams(engine, lab):
    def note(connection, **signal):
        opened.append(connection)

    opened, engine.reply = [], stream(delta("first"), asyncio.Event())
    reply = await lab.play()
    connection_created.connect(note)
    await reply.until(b"first")
    assert opened
    await eventually(lambda: not any(wrapper.connection for wrapper in opened))


async def test_a_real_engine_answers(start_gateway, llama_server):
    gateway = await start_gateway(pool(), model(llama_server, engine="llamacpp"))
    (key, _), operator = await run_query(make_key), await run_query(Visitor)
    reply = await call(gateway, operator, key, max_tokens=4)
    choices = [choice for event in reply.events[:-1] for choice in event.get("choices", ())]
    assert any(choice["delta"].get("content") for choice in choices)
    assert (await gateway.record()).completion_tokens == 4


async def test_leaving_the_page_stops_the_engine_and_is_billed_so_far(gateway, engine, lab):
    engine.reply = stream(delta("first", counts=usage(10, 1)), asyncio.Event())
    reply = await lab.play()
    await reply.until(b"first")
    await reply.disconnect()
    (record,) = await eventually(gateway.records)
    assert (record.outcome, record.completion_tokens) == ("aborted", 1)
    await eventually(lambda: engine.cancelled == 1)
