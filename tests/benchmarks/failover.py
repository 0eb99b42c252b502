"""Three replicas under a flood from two organisations, while the scheduler, a replica and Redis fail in turn.

docs/reference/measurements.md has the figures. Exits with 1 if a target is missed.
"""

import asyncio
import contextlib
import itertools
import math
import random
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psycopg

from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.engine import FakeEngine, answer
from tests.support.real import postgres_server
from tests.support.redis import Sentinel, running_redis
from tests.support.serve import serving

SLOTS, SOUTH_SHARE, CLIENTS = 16, 0.25, {"nlp": 16, "chem": 24}
PAUSE_SECONDS, WATCH_SECONDS, STEP_SECONDS = 8, 20, 0.05
MOST_SECONDS_TO_BUSY, MOST_POINTS_OFF = 6, 3


@dataclass(eq=False)
class Run:
    replica: str
    team: str
    began: float
    ended: float = math.inf


class Cluster:
    def __init__(self, folder, stack, engine):
        self.folder, self.stack, self.chance = folder, stack, random.Random(1)
        self.database = stack.enter_context(postgres_server()).new_database()
        self.redis = stack.enter_context(running_redis(folder / "redis"))
        self.sentinel = Sentinel(self.redis, stack)
        (folder / "dsn").write_text(self.database)
        (folder / "secret.key").write_text("test-secret-key-0123456789abcdefghijk")
        self.settings = [
            f'secret_key_file = "../secret.key"\n{self.sentinel.hcl}',
            'store {\nkind = "postgres"\ndsn_file = "../dsn"\n}',
            pool(capacity=SLOTS),
            model(engine.url, upstream=f"max_active = {SLOTS}"),
        ]
        self.replicas, self.absent, engine.reply = {}, set(), self.run
        self.runs, self.whole, self.failed_waiters, self.most_running = [], [], 0, 0

    async def start(self, name):
        replica = serving(self.folder / name, *self.settings)
        self.replicas[name] = await asyncio.to_thread(self.stack.enter_context, replica)

    async def run(self, request):
        """The engine. It has no limit of its own, so that it sees any dispatch too many."""
        self.runs.append(run := Run(*(await request.json())["user"].split(), time.monotonic()))
        if run.replica not in self.absent:
            living = [one for one in self.runs[-500:] if one.replica not in self.absent]
            self.most_running = max(self.most_running, sum(one.ended == math.inf for one in living))
        try:
            await asyncio.sleep(self.chance.uniform(0.3, 0.7))
        finally:
            run.ended = time.monotonic()
        return await answer()(request)

    async def keep_sending(self, session, name, team, key):
        body = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "user": f"{name} {team}"}
        while True:
            url, headers = (
                f"{self.replicas[name].url}/v1/chat/completions",
                {"authorization": f"Bearer {key}"},
            )
            with contextlib.suppress(aiohttp.ClientError):
                async with session.post(url, json=body, headers=headers) as reply:
                    await reply.read()
                if reply.ok:
                    self.whole.append(reply.headers["x-request-id"])
                    continue
                # Only a request that was queued has this header.
                self.failed_waiters += "x-llmflow-queue-ms" in reply.headers and name not in self.absent
            await asyncio.sleep(0.2)

    async def find(self, session, *, schedules):
        for name, replica in self.replicas.items():
            async with session.get(f"{replica.url}/metrics") as reply:
                if ('llmflow_schedules_pool{pool="main"} 1' in await reply.text()) == schedules:
                    return name
        raise LookupError

    async def kill(self, name):
        self.absent.add(name)
        self.replicas[name].process.kill()
        await asyncio.sleep(PAUSE_SECONDS)
        await self.start(name)
        self.absent.remove(name)

    async def pause(self, name):
        self.absent.add(name)
        self.replicas[name].process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(PAUSE_SECONDS)
        self.replicas[name].process.send_signal(signal.SIGCONT)
        # It counts as living once it has found that its lease has ended, and has joined again.
        await asyncio.sleep(1)
        self.absent.remove(name)

    def figures(self, since):
        """The seconds until the pool stays 90% busy, by the half second, and south's share."""
        runs = [run for run in self.runs if run.ended > since]
        times = [since + step * STEP_SECONDS for step in range(round(WATCH_SECONDS / STEP_SECONDS))]
        busy = [[run.team for run in runs if run.began <= at < run.ended] for at in times]
        idle = [step for step in range(len(times) - 10) if sum(map(len, busy[step:][:10])) < 9 * SLOTS]
        teams = list(itertools.chain(*busy))
        return (idle[-1] + 1) * STEP_SECONDS if idle else 0, teams.count("chem") / len(teams)

    def unrecorded(self):
        with psycopg.connect(self.database) as connection:
            rows = connection.execute("SELECT id FROM budgets_usagerecord WHERE outcome = 'completed'")
            return set(self.whole) - {id for (id,) in rows}


async def main(folder, stack):
    engine = await FakeEngine().start()
    cluster = Cluster(folder, stack, engine)
    for name in "abc":
        await cluster.start(name)
    keys = {team: cluster.replicas["a"].new_key(team, rpm=10**6) for team in CLIENTS}
    for team in CLIENTS:
        budget = {"kind": "team", "name": team, "period": "month", "max_cost": 10**6}
        cluster.replicas["a"].admin("PUT", "budgets", budget).raise_for_status()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        clients = [
            asyncio.create_task(cluster.keep_sending(session, name, team, keys[team]))
            for name, (team, count) in itertools.product("abc", CLIENTS.items())
            for _ in range(count)
        ]

        async def on(fault, *, schedules):
            await fault(await cluster.find(session, schedules=schedules))

        faults = {
            "The scheduler is killed": lambda: on(cluster.kill, schedules=True),
            "The scheduler is paused": lambda: on(cluster.pause, schedules=True),
            "Another replica is paused": lambda: on(cluster.pause, schedules=False),
            "Redis fails over": lambda: asyncio.to_thread(cluster.redis.stop),
            "Redis is emptied": lambda: asyncio.to_thread(cluster.sentinel.standby.empty),
        }
        await asyncio.sleep(5)
        print("| | Most slots in use | Waiters that failed | South's share | Busy again after, s |")
        print("|---" * 5 + "|")
        verdicts = []
        for title, cause in faults.items():
            cluster.most_running, cluster.failed_waiters, began = 0, 0, time.monotonic()
            await asyncio.gather(cause(), asyncio.sleep(WATCH_SECONDS))
            seconds, share = cluster.figures(began)
            counts = f"{cluster.most_running} | {cluster.failed_waiters}"
            print(f"| {title} | {counts} | {share:.1%} | {seconds:.1f} |")
            verdicts += [cluster.most_running <= SLOTS, not cluster.failed_waiters]
            verdicts += [abs(share - SOUTH_SHARE) * 100 <= MOST_POINTS_OFF, seconds <= MOST_SECONDS_TO_BUSY]
        for client in clients:
            client.cancel()
    await eventually(lambda: not cluster.unrecorded() and not cluster.sentinel.standby.held())
    print(f"\nEach of {len(cluster.whole):,} whole answers has its record, and nothing is still held.")
    await engine.stop()
    return all(verdicts)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as started:
        sys.exit(0 if asyncio.run(main(Path(scratch), started)) else 1)
