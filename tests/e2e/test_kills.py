"""`serve` is killed at random moments under load, while retention deletes its records.

Since the records do not last, a trigger copies each one that is inserted to a table without a unique key.
"""

import asyncio
import contextlib
import random
import sqlite3
import sys
import time
from collections import Counter
from types import SimpleNamespace

import aiohttp
import psycopg
import pytest

from budgets.ledger.segments import spool_files
from tests.support.clock import eventually
from tests.support.configuration import model, pool, write_config
from tests.support.installation import BUDGET, LIMITS, Traffic
from tests.support.processes import answers, free_port, running, wait_until
from tests.support.serve import Served

KILLS = 50
# The share of them that come during the start, which replays what the kill before left.
EARLY = 0.2
GATEWAY = [sys.executable, "-m", "tests.e2e.hurried_gateway"]

COLUMNS = "id, outcome, estimated, prompt_tokens, completion_tokens, cost"
COPY = f"INSERT INTO inserted VALUES ({', '.join(f'NEW.{name}' for name in COLUMNS.split(', '))});"
TRIGGER = "CREATE TRIGGER copy AFTER INSERT ON budgets_usagerecord FOR EACH ROW"
WATCH = {
    "sqlite": [f"{TRIGGER} BEGIN {COPY} END"],
    "postgres": [
        f"CREATE FUNCTION copy() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {COPY} RETURN NULL; END'",
        f"{TRIGGER} EXECUTE FUNCTION copy()",
    ],
}


class Site:
    def __init__(self, folder, engine_url, database_url):
        self.folder, self._database_url, self.keys = folder, database_url, []
        self.url, self.log = f"http://127.0.0.1:{free_port()}", folder / "serve.log"
        self.replicas = {"only": SimpleNamespace(url=self.url)}
        store = 'kind = "postgres"\ndsn_file = "dsn"' if database_url else ""
        (folder / "dsn").write_text(database_url or "")
        self._config = write_config(
            folder,
            f'listen = "{self.url.removeprefix("http://")}"',
            f'store {{\n{store}\nretention = "100ms"\nbatch_size = 10\n}}',
            pool(capacity=64),
            model(engine_url, upstream="max_active = 64"),
        )

    def query(self, statement):
        if self._database_url:
            connection = psycopg.connect(self._database_url, autocommit=True)
        else:
            connection = sqlite3.connect(
                self.folder / "data/llmflow.sqlite3", isolation_level=None, timeout=30
            )
        with contextlib.closing(connection):
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    @contextlib.contextmanager
    def starting(self):
        self._logged = self.log.stat().st_size if self.log.exists() else 0
        with running([*GATEWAY, "serve", "-c", self._config], self.log) as process:
            yield Served(self._config, process, self.log, self.url)

    async def logs(self, served, *texts):
        """Waits until this start has logged any of them."""

        def has_logged():
            latest = self.log.read_bytes()[self._logged :].decode()
            assert served.process.poll() is None, latest
            return any(text in latest for text in texts)

        await eventually(has_logged)


@pytest.fixture
def engine_url(tmp_path):
    url, log = f"http://127.0.0.1:{(port := free_port())}", tmp_path / "engine.log"
    with running([sys.executable, "-m", "tests.benchmarks.rig.upstream", port], log) as process:
        wait_until(lambda: answers(f"{url}/health"), process, log)
        yield url


@contextlib.asynccontextmanager
async def load(traffic):
    clients = [asyncio.create_task(traffic.keep_sending(0.01)) for _ in range(12)]
    yield
    for client in clients:
        client.cancel()
    endings = await asyncio.gather(*clients, return_exceptions=True)
    assert not [ending for ending in endings if isinstance(ending, Exception)]


async def run_and_kill(site, traffic, chance):
    is_early, moment = chance.random() < EARLY, chance.random()
    with site.starting() as served:
        await site.logs(served, *(["replaying"] if is_early else []), "listening on")
        async with load(traffic):
            if not is_early:
                await traffic.sees("whole", count=1)
            await asyncio.sleep(moment * (0.05 if is_early else 1.2))
            served.process.kill()
            # So that the clients read whatever was sent to them.
            await asyncio.sleep(0.05)


def check_rollups(site):
    tokens = "sum(prompt_tokens), sum(completion_tokens)"
    (expected,) = site.query(f"SELECT sum(cost), count(*), {tokens} FROM inserted")
    for table in ("rollup", "teamrollup"):
        for span in ("hour", "day", "month"):
            sums = f"sum(cost), sum(requests + refused_requests), {tokens}"
            assert site.query(f"SELECT {sums} FROM budgets_{table} WHERE span = '{span}'") == [expected]
    for kind in ("org", "team", "key"):
        assert site.query(f"SELECT sum(cost) FROM budgets_scopespend WHERE scope LIKE '{kind}:%'") == [
            expected[:1]
        ]
    assert site.query("SELECT sum(usage) FROM budgets_poolusage") == [expected[:1]]


@pytest.mark.long
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("database", ["sqlite", "postgres"])
async def test_every_whole_answer_is_recorded_once_and_nothing_twice(database, engine_url, tmp_path, request):
    url = request.getfixturevalue("postgres").new_database() if database == "postgres" else None
    site, chance, began = Site(tmp_path, engine_url, url), random.Random(database), time.monotonic()
    with site.starting() as served:
        await site.logs(served, "listening on")
        for team in ("nlp", "chem"):
            served.admin("PUT", "budgets", {"kind": "team", "name": team, **BUDGET}).raise_for_status()
            site.keys.append(served.new_key(team, **LIMITS))
    for statement in (
        f"CREATE TABLE inserted AS SELECT {COLUMNS} FROM budgets_usagerecord",
        *WATCH[database],
    ):
        site.query(statement)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True)) as session:
        traffic = Traffic(site, session, tokens=10)
        for _ in range(KILLS):
            await run_and_kill(site, traffic, chance)
    with site.starting() as served:
        await site.logs(served, "listening on")
        await eventually(lambda: site.query("SELECT count(*) FROM budgets_usagerecord") == [(0,)])
        assert served.stop() == 0

    rows = site.query("SELECT id, outcome, cost, estimated FROM inserted")
    assert [id for id, times in Counter(row[0] for row in rows).items() if times > 1] == []
    stored = {id: (outcome, cost, bool(estimated)) for id, outcome, cost, estimated in rows}
    whole = {result.id: ("completed", result.cost, False) for result in traffic.results if result.whole}
    assert whole and {id: stored.get(id) for id in whole} == whole
    check_rollups(site)
    outcomes = Counter(outcome for outcome, _, _ in stored.values())
    cut = [(cost, estimated) for outcome, cost, estimated in stored.values() if outcome == "partial"]
    assert cut and all(cost and estimated for cost, estimated in cut)
    assert spool_files(tmp_path / "data/spool") == []
    print(
        f"{database}: {len(whole)} whole answers, records {dict(outcomes)}, {time.monotonic() - began:.0f} s"
    )
