"""Replicas on a real PostgreSQL and Redis, all processes of their own, and clients that keep them busy.

The engines are the benchmarks' simulated ones, which start at once and so can be killed and brought back.
"""

import asyncio
import contextlib
import itertools
import json
import random
import signal
import sys
from dataclasses import dataclass

import aiohttp
import httpx
import psutil
import psycopg

from tests.support.clock import eventually
from tests.support.configuration import MASTER_KEY, model, pool
from tests.support.gateway import CHAT
from tests.support.processes import answers, free_port, running, wait_until
from tests.support.real import postgres_server
from tests.support.redis import running_redis
from tests.support.serve import serving

CLOSE = {"connection": "close"}
ADMIN = {"authorization": f"Bearer {MASTER_KEY}"}
BUDGET = {"period": "month", "max_cost": 10**6}
LIMITS = {"rpm": 10**6, "tpm": 10**9, "max_inflight": 1000}
# The prices of `model`, in nano-GPU-hours a token.
PROMPT_PRICE, OUTPUT_PRICE = 1000, 10_000


class Installation:
    def __init__(self, folder, postgres, redis, stack):
        self.folder, self.postgres, self.redis, self._stack = folder, postgres, redis, stack
        self.database = postgres.new_database()
        (folder / "dsn").write_text(self.database)
        (folder / "secret.key").write_text("test-secret-key-0123456789abcdefghijk")
        self.replicas, self.keys = {}, []
        self._client = stack.enter_context(httpx.Client(trust_env=False, timeout=30, headers=CLOSE))
        self._ports = [free_port(), free_port()]
        self.engines = [self.start_engine(number) for number in range(2)]

    def start_engine(self, number):
        port, log = self._ports[number], self.folder / "engines.log"
        process = self._stack.enter_context(
            running([sys.executable, "-m", "tests.benchmarks.rig.upstream", port], log)
        )
        wait_until(lambda: answers(f"http://127.0.0.1:{port}/health"), process, log)
        return process

    def start_replica(self, name, settings="", store="", **options):
        shared = [
            f'secret_key_file = "../secret.key"\n{self.redis.hcl}',
            f'store {{\nkind = "postgres"\ndsn_file = "../dsn"\n{store}\n}}',
            pool(capacity=64),
            model(*(f"http://127.0.0.1:{port}" for port in self._ports), upstream="max_active = 64"),
        ]
        replica = serving(self.folder / name, settings, *shared, **options)
        self.replicas[name] = self._stack.enter_context(replica)

    def open_accounts(self):
        """Each key has limits and a budget, so that its requests take all that a request can."""
        replica = next(iter(self.replicas.values()))
        for team in ("nlp", "chem"):
            replica.admin("PUT", "budgets", {"kind": "team", "name": team, **BUDGET}).raise_for_status()
            self.keys.append(replica.new_key(team, **LIMITS))

    def query(self, statement):
        with psycopg.connect(self.database) as connection:
            return connection.execute(statement).fetchall()

    def usage(self, replica, key):
        return self._get(replica, "/v1/usage", {"authorization": f"Bearer {key}"}).json()

    def _get(self, replica, path, headers=None):
        """A refusal is a failed assertion, which `settle` waits out: workers recover one by one."""
        reply = self._client.get(replica.url + path, headers=headers)
        assert reply.status_code == 200, reply.text
        return reply

    @contextlib.contextmanager
    def engines_paused(self):
        for engine in self.engines:
            engine.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            for engine in self.engines:
                engine.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def ledger_locked(self):
        with psycopg.connect(self.database) as connection:
            connection.execute("LOCK TABLE budgets_usagerecord IN SHARE MODE")
            yield

    def check_ledger(self, results):
        """Each whole answer has its record at its price, and every rollup counts each record once."""
        stored = dict(self.query("SELECT id, cost FROM budgets_usagerecord WHERE outcome = 'completed'"))
        whole = {result.id: result.cost for result in results if result.whole}
        assert whole and {id: stored.get(id) for id in whole} == whole
        sources = [
            "usagerecord",
            *(f"scopespend WHERE scope LIKE '{kind}:%'" for kind in ("org", "team", "key")),
            *(
                f"{table} WHERE span = '{span}'"
                for table in ("rollup", "teamrollup")
                for span in ("hour", "day", "month")
            ),
        ]
        (totals,) = self.query(
            "SELECT " + ", ".join(f"(SELECT sum(cost) FROM budgets_{source})" for source in sources)
        )
        assert len(set(totals)) == 1, totals

    def check_idle(self):
        assert self.redis.held() == {}
        for replica in self.replicas.values():
            self._get(replica, "/healthz")
            (main,) = self._get(replica, "/admin/fairshare", ADMIN).json()["data"]
            assert (main["inflight"], main["queued"], main["queued_bytes"]) == (0, 0, 0)
            for key in self.keys:
                assert [budget["held"] for budget in self.usage(replica, key)["budgets"]] == [0]
            assert "\nllmflow_accounting_queue_length 0.0\n" in self._get(replica, "/metrics").text

    async def settle(self, results):
        """Spools are stored and leases run out by themselves, but not at once."""
        for _ in range(300):
            with contextlib.suppress(AssertionError):
                self.check_ledger(results)
                return self.check_idle()
            await asyncio.sleep(0.2)
        self.check_ledger(results)
        return self.check_idle()


@contextlib.contextmanager
def installed(folder):
    with (
        postgres_server() as postgres,
        running_redis(folder / "redis") as redis,
        contextlib.ExitStack() as stack,
    ):
        yield Installation(folder, postgres, redis, stack)


def workers_of(replica):
    own = psutil.Process(replica.process.pid)
    return own.children() or [own]


@dataclass
class Result:
    """One request as its client saw it. A broken connection leaves it without `ending`."""

    replica: str
    id: str = ""
    status: int = 0
    started: bool = False
    # "whole", "left", or the code of an error.
    ending: str | None = None
    cost: int = 0

    @property
    def whole(self):
        return self.ending == "whole"

    def read(self, body):
        events = [event.removeprefix(b"data: ") for event in body.strip().split(b"\n\n")]
        done = events[-1] == b"[DONE]"
        last = json.loads(events[-2 if done else -1])
        if "error" in last:
            self.ending = last["error"]["code"]
        else:
            assert done or len(events) == 1, "a stream ended cleanly without being whole"
            self.ending, usage = "whole", last["usage"]
            self.cost = usage["prompt_tokens"] * PROMPT_PRICE + usage["completion_tokens"] * OUTPUT_PRICE


class Traffic:
    """Half of it is streams, and `leaving` of the clients hang up in the middle of one."""

    def __init__(self, installation, session, leaving=0.1, tokens=6):
        self.results = []
        self._installation, self._session = installation, session
        self._leaving, self._tokens = leaving, tokens
        self._chance = random.Random(7)

    async def keep_sending(self, pause):
        for name in itertools.cycle(self._installation.replicas):
            draw = self._chance.random()
            await self.send(name, stream=draw < 0.5, leave=draw < self._leaving)
            await asyncio.sleep(pause)

    async def send(self, name, *, result=None, key=None, stream=False, leave=False, **fields):
        self.results.append(result := result or Result(name))
        headers = {"authorization": f"Bearer {key or self._chance.choice(self._installation.keys)}"}
        body = CHAT | {"max_tokens": self._tokens, **fields}
        body |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        url = f"{self._installation.replicas[name].url}/v1/chat/completions"
        with contextlib.suppress(aiohttp.ClientError):
            async with self._session.post(url, json=body, headers=headers) as response:
                result.id, result.status = response.headers.get("x-request-id"), response.status
                first = await response.content.readany()
                result.started = response.ok
                if leave and response.ok:
                    result.ending = "left"
                else:
                    result.read(first + await response.content.read())
        return result

    async def sees(self, ending, count=10, on=None):
        """Waits for so many more requests to end like that, on each replica or on those named."""
        since = len(self.results)

        def enough(name):
            return (
                sum((result.replica, result.ending) == (name, ending) for result in self.results[since:])
                >= count
            )

        await eventually(lambda: all(map(enough, on or self._installation.replicas)), timeout=60)


@contextlib.asynccontextmanager
async def under_load(installation, clients, pause, **options):
    """Each request has a connection of its own, so that they spread over the workers."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True)) as session:
        traffic = Traffic(installation, session, **options)
        tasks = [asyncio.create_task(traffic.keep_sending(pause)) for _ in range(clients)]
        try:
            yield traffic
        finally:
            for task in tasks:
                task.cancel()
            endings = await asyncio.gather(*tasks, return_exceptions=True)
    assert not [ending for ending in endings if isinstance(ending, Exception)]
    await installation.settle(traffic.results)
