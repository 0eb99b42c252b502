from datetime import UTC, datetime

from prometheus_client import CollectorRegistry

from budgets.alerts import fullness_metric
from budgets.ledger.store import store
from budgets.money import NANO
from llmflow.core.db.queries import DatabaseUnavailable, run_query
from tests.support.clock import Clock
from tests.support.usage import put_budget, record


async def test_organisations_and_teams_have_a_series_while_the_database_answers(
    time_machine, gateway, monkeypatch
):
    async def read():
        await metric.job.run_once()
        (family,) = metric.collect()
        return {
            (each.labels["org"], each.labels["team"], each.labels["label"]): each.value
            for each in family.samples
        }

    def down():
        raise DatabaseUnavailable("It is down.")

    time_machine.move_to(datetime(2030, 4, 11, tzinfo=UTC))
    metric = fullness_metric.FullnessMetric(CollectorRegistry(), Clock())
    await put_budget(gateway, 4)
    await put_budget(gateway, 8, "org", "north")
    await put_budget(gateway, 0, name="vision")
    await put_budget(gateway, 1, label="later", period="once", starts_at="2031-01-01", ends_at="2032-01-01")
    await put_budget(gateway, 1, "members")
    await run_query(store, [record(cost=2 * NANO)])
    assert await read() == {("north", "nlp", ""): 0.5, ("north", "", ""): 0.25}
    monkeypatch.setattr(fullness_metric, "_samples", down)
    assert await read() == {}
