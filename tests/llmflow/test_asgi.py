from proxy import runtime
from tests.support.gateway import Harness


async def test_with_a_migration_unapplied_the_gateway_is_not_ready_and_names_it(monkeypatch):
    monkeypatch.setattr(runtime, "missing_migrations", lambda: ["budgets.0007_later"])
    reply = await Harness(None).get("/healthz", key="none")
    assert reply.status == 503
    assert "budgets.0007_later" in reply.error["message"]
