import threading

import pytest
from django.db import OperationalError
from django.db.backends.utils import CursorWrapper

from accounts.changes import Change
from accounts.models import Key
from llmflow.core.db.queries import run_query
from proxy.auth import authenticator
from tests.support.clock import Clock, eventually


class Database:
    """Fails or hangs on demand, and counts the lookups that reach it."""

    def __init__(self, monkeypatch):
        self.fault, self.lookups, self.mended = None, 0, threading.Event()
        execute = CursorWrapper.execute

        def faulty(cursor, statement, *arguments):
            if self.fault and not self.mended.is_set():
                self.lookups += statement.startswith("SELECT") and "secret_hash" in statement
                if self.fault == "hangs":
                    self.mended.wait(60)
                raise OperationalError("the database is down")
            return execute(cursor, statement, *arguments)

        monkeypatch.setattr(CursorWrapper, "execute", faulty)


@pytest.fixture
async def stale(start_gateway):
    """A gateway whose key is known, and past `key_cache_ttl`."""
    gateway = await start_gateway(clock=(clock := Clock()))
    await status(gateway)
    clock.advance(31)
    return gateway


@pytest.fixture
def database(stale, monkeypatch):
    yield (database := Database(monkeypatch))
    database.mended.set()


async def status(gateway, **options):
    return (await gateway.get("/v1/models", **options)).status


@pytest.mark.parametrize("fault", ["fails", "hangs"])
async def test_a_stale_key_is_served_without_waiting_again_until_the_database_is_back(
    stale, database, fault, monkeypatch
):
    monkeypatch.setattr(authenticator, "REREAD_SECONDS", 0.2)
    await run_query(Key.objects.all().delete)
    database.fault = fault
    assert [await status(stale) for _ in range(5)] == [200] * 5
    assert await status(stale, key="llmf-unknown") == 503
    assert await eventually(lambda: database.lookups) == 1
    monkeypatch.setattr(authenticator, "REREAD_SECONDS", 60)
    database.mended.set()

    async def refused():
        return [await status(stale), await status(stale, key="llmf-unknown")] == [401, 401]

    await eventually(refused)


async def test_a_key_that_is_known_to_have_changed_is_not_served_from_memory(stale, database):
    database.fault = "fails"
    assert await status(stale) == 200
    stale.gateway.authenticator.invalidate(Change("team", "nlp"))
    assert await status(stale) == 503
