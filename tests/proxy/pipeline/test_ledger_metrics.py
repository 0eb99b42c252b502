import pytest

from llmflow.core.db.queries import DatabaseUnavailable
from tests.support.clock import Clock
from tests.support.configuration import model, pool


async def test_a_gauge_says_when_the_budgets_are_stale(start_gateway, engine, monkeypatch):
    async def unreachable(*query):
        raise DatabaseUnavailable

    gateway = await start_gateway(pool(), model(engine.url), clock=(clock := Clock()))
    monkeypatch.setattr("proxy.limits.budgets.run_query", unreachable)
    with pytest.raises(DatabaseUnavailable):
        await gateway.gateway.budgets.refresh()
    assert gateway.metric("llmflow_budgets_stale") == 0
    clock.advance(30)
    assert gateway.metric("llmflow_budgets_stale") == 1
