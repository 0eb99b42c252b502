import asyncio
import threading
from collections import Counter

import pytest
from django.db import connection

from accounts import auth_failures
from accounts.models import User
from accounts.services import keys, tokens
from budgets.reports import spend
from llmflow.admin_work import gate
from llmflow.admin_work import queue as bounds
from llmflow.core.db.queries import run_query
from tests.llmflow.console.conftest import Visitor
from tests.support.accounts import OPERATOR, make_cast
from tests.support.clock import eventually

REPORT = "/admin/spend?from=2026-01-01&to=2026-02-01"
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"


def new_token():
    return tokens.create_token(OPERATOR, User.objects.get(name="member"))[1]


@pytest.fixture
async def token(gateway):
    await run_query(make_cast)
    return await run_query(new_token)


@pytest.fixture
def stall(monkeypatch):
    """Makes a function wait, and gives the list of its calls with the event that ends the wait."""
    calls, go_on = [], threading.Event()

    def stalled(module, name):
        real = getattr(module, name)

        def wait_then_call(*args, **options):
            calls.append(args)
            assert go_on.wait(60)
            return real(*args, **options)

        monkeypatch.setattr(module, name, wait_then_call)
        return calls, go_on

    yield stalled
    go_on.set()


async def test_one_persons_flood_runs_two_at_a_time_and_keeps_nobody_waiting(gateway, token, stall):
    second = await run_query(new_token)
    visitor = await run_query(lambda: Visitor(User.objects.get(name="member")))
    ways = [{"key": token}, {"key": second}, {"headers": {"cookie": visitor.cookie, "authorization": ""}}]
    for way in ways:
        assert (await gateway.get("/admin/whoami", **way)).status == 200
    calls, go_on = stall(spend, "report")
    flood = [gateway.get(REPORT, **ways[number % 3]) for number in range(100)]
    await eventually(lambda: len(calls) == 2)
    for reply in (gateway.chat(), gateway.get("/healthz"), gateway.admin("GET", "teams")):
        assert (await reply).status == 200
    assert Counter(reply.status for reply in flood) == {None: bounds.MAX_OPEN_EACH, 429: 36}
    assert flood[-1].error["code"] == "admin_busy" and flood[-1].headers["retry-after"]
    for reply in flood[4 : bounds.MAX_OPEN_EACH]:
        await reply.disconnect()
    assert len(calls) == 2
    go_on.set()
    assert [(await reply).status for reply in flood[:4]] == [200] * 4
    assert len(calls) == 4 and gate.queue.total.open == 0


@pytest.mark.parametrize("statement", [ENDLESS, "SELECT 1"])
async def test_a_report_stops_when_its_reader_leaves(gateway, token, monkeypatch, caplog, statement):
    began = threading.Event()

    def endless_report(*args, **options):
        while True:
            with connection.cursor() as cursor:
                began.set()
                cursor.execute(statement)

    monkeypatch.setattr(spend, "report", endless_report)
    reply = gateway.get(REPORT, key=token)
    await eventually(began.is_set)
    await asyncio.sleep(0.05)
    # PostgreSQL's own deadline would end the statement after 10 s.
    await asyncio.wait_for(reply.disconnect(), 8)
    assert gate.queue.total.running == 0 and not caplog.records


async def test_a_change_is_finished_when_its_sender_leaves(gateway, token, stall):
    calls, go_on = stall(keys, "create_key")
    reply = gateway.post("/admin/keys", {"team": "nlp"}, key=token)
    await eventually(lambda: calls)
    leaving = asyncio.create_task(reply.disconnect())
    await asyncio.sleep(0.02)
    assert gate.queue.total.running == 1
    go_on.set()
    await leaving
    assert len((await gateway.get("/admin/keys", key=token)).json()["data"]) == 1


async def test_an_unread_answer_keeps_nobody_waiting(gateway, token):
    for _ in range(3):
        unread = gateway.get(REPORT, key=token)
        unread.reading.clear()
        await unread.until(b"data")
    assert (await gateway.get("/admin/whoami", key=token)).status == 200


async def test_the_identity_provider_is_refused_in_its_own_format(gateway, monkeypatch):
    monkeypatch.setattr(bounds, "MAX_OPEN_EACH", 0)
    reply = await gateway.get("/scim/v2/Users")
    assert reply.status == 429 and reply.json()["status"] == "429" and reply.headers["retry-after"]


async def test_made_up_methods_share_one_label(gateway):
    for method in ("BREW", "STEEP"):
        await gateway.request(method, "/healthz")
    page = (await gateway.get("/metrics")).body.decode()
    assert "BREW" not in page and 'latency_seconds_by_view_method_count{method="<invalid method>"' in page


async def test_a_flood_of_wrong_tokens_keeps_out_no_valid_one_from_its_network(gateway, token, stall):
    calls, go_on = stall(auth_failures.limit, "count")
    flood = [gateway.get("/admin/whoami", key=f"llma-{number:043}") for number in range(100)]
    first_uses = [gateway.get("/admin/whoami", key=token), gateway.admin("GET", "whoami")]
    assert [(await reply).status for reply in first_uses] == [200, 200]
    await eventually(lambda: len(calls) == bounds.MAX_RUNNING_STRANGERS)
    # The strangers now use all the room that they have, as they do while an identity provider is slow.
    assert (await gateway.get("/admin/whoami", key=await run_query(new_token))).status == 200
    go_on.set()
    assert {(await reply).status for reply in flood} == {401, 429}
