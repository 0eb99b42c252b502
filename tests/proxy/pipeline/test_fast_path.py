"""The causes of speed. Speed itself is for the benchmark."""

import asyncio

import pytest
from django.db.backends.utils import CursorWrapper

from budgets.ledger import writer
from tests.support.clock import Clock
from tests.support.configuration import model, pool


@pytest.mark.parametrize("stream", [False, True])
async def test_a_known_key_with_limits_and_budgets_needs_no_query_and_no_thread(
    start_gateway, engine, monkeypatch, stream
):
    # Background work does query, so it is kept out of the way.
    for period in ("FLUSH_SECONDS", "SYNC_SECONDS"):
        monkeypatch.setattr(writer, period, 3600)
    gateway = await start_gateway('budget_refresh = "1h"', pool(), model(engine.url), clock=Clock())
    key = await gateway.new_key(rpm=100, tpm=100_000, max_inflight=5)
    for kind, name in (("org", "north"), ("team", "nlp")):
        budget = {"kind": kind, "name": name, "period": "month", "max_cost": 10}
        assert (await gateway.admin("PUT", "budgets", budget)).status == 200
    await gateway.chat(key=key)

    seen = []
    with monkeypatch.context() as patch:
        patch.setattr(
            CursorWrapper, "_execute_with_wrappers", lambda self, sql, *args, **options: seen.append(sql)
        )
        patch.setattr(asyncio.get_running_loop(), "run_in_executor", lambda *call: seen.append(call))
        reply = await gateway.chat(key=key, stream=stream)
    assert (reply.status, seen) == (200, [])
