"""What a change and a refresh read, however many budgets there are."""

import pytest
from django.db.backends.utils import CursorWrapper

from accounts.models import User
from accounts.services import people
from budgets import services
from budgets.ledger import Ledger
from budgets.models import Budget
from llmflow.core.config.schema import Store
from llmflow.core.db.queries import run_query
from tests.support.accounts import OPERATOR
from tests.support.configuration import model, pool
from tests.support.redis import running_redis
from tests.support.usage import kill, put_budget, record

NLP = {"kind": "team", "name": "nlp"}


@pytest.fixture
def shared(request, tmp_path):
    if request.param == "local":
        yield ""
    else:
        with running_redis(tmp_path / "redis") as server:
            yield server.hcl


def seed(count):
    terms = {"kind": "tag", "period": "month", "max_cost": 10**9}
    Budget.objects.bulk_create(Budget(scope=f"tag:{number}", **terms) for number in range(count))


@pytest.mark.parametrize(
    ("shared", "count"),
    [("local", 210), *(pytest.param(kind, 21_000, marks=pytest.mark.long) for kind in ("local", "redis"))],
    indirect=["shared"],
)
async def test_a_change_reads_its_own_scope_and_a_refresh_what_has_changed(
    shared, count, start_gateway, engine, monkeypatch
):
    monkeypatch.setattr("proxy.limits.budgets.PAGE_SIZE", count // 21)
    await run_query(seed, count)
    gateway = await start_gateway(pool(), model(engine.url), shared, 'budget_refresh = "1h"')
    budgets, counters = gateway.gateway.budgets, gateway.gateway.counters
    # Connecting to Redis has all budgets read once more.
    await counters.settled()
    while not budgets.are_current:
        await gateway.get("/v1/usage")
    await budgets.refresh()
    queries, caught_up, execute, catch_up = [], [], CursorWrapper.execute, counters.catch_up

    def noting_query(cursor, sql, params=None):
        queries.append(sql)
        return execute(cursor, sql, params)

    def noting_rows(spends):
        caught_up.extend(cap.budget.scope for cap, _ in spends)
        return catch_up(spends)

    def read():
        """The queries for budgets with their spend, and the rows that they gave, since the last call."""
        found = sum(sql.startswith('SELECT "budgets_budget"') and "scopespend" in sql for sql in queries)
        rows = caught_up.copy()
        queries.clear()
        caught_up.clear()
        return found, rows

    monkeypatch.setattr(CursorWrapper, "execute", noting_query)
    monkeypatch.setattr(counters, "catch_up", noting_rows)
    await budgets.refresh()
    assert read() == (0, [])
    await run_query(lambda: services.set_budget(OPERATOR, **NLP, period="day", max_cost=9))
    assert (await gateway.chat()).status == 200
    assert read() == (1, ["team:nlp"])
    await budgets.refresh()
    assert read() == (1, ["team:nlp"])
    await budgets.refresh()
    assert read() == (0, [])
    assert len(budgets.caps([f"tag:{count - 1}"], None, 0)) == 1


async def test_a_refresh_finds_the_changes_of_which_this_process_was_not_told(gateway, monkeypatch):
    monkeypatch.setattr(services, "announce", lambda change: None)
    for change, status in [
        (lambda: services.set_budget(OPERATOR, **NLP, period="day", max_cost=0), 429),
        (lambda: services.remove_budget(OPERATOR, **NLP), 200),
    ]:
        await run_query(change)
        assert (await gateway.chat()).status != status
        await gateway.gateway.budgets.refresh()
        assert (await gateway.chat()).status == status


async def test_a_refresh_counts_what_a_dead_process_left_in_its_spool(gateway, tmp_path):
    await put_budget(gateway, 1)
    await gateway.gateway.budgets.refresh()
    dead = Ledger(tmp_path / "data" / "spool", Store())
    dead.reserve()
    dead.note(record(cost=10**9))
    kill(dead)
    await gateway.gateway.ledger.adopt_orphans()
    await gateway.gateway.budgets.refresh()
    assert (await gateway.chat()).error["code"] == "insufficient_quota"


async def test_a_refresh_learns_the_new_name_of_a_person_with_a_budget(gateway):
    ada = await run_query(lambda: User.objects.create(name="ada"))
    key = await gateway.new_key(owner=ada)
    await put_budget(gateway, 0, "user", "nlp/ada")
    await gateway.gateway.budgets.refresh()
    await run_query(people.rename_user, OPERATOR, ada, "lovelace")
    await gateway.gateway.budgets.refresh()
    assert "nlp/lovelace" in (await gateway.chat(key=key)).error["message"]
