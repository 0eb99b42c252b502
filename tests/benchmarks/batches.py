"""Batches through `serve` with the official SDK: a large file, a full pool, and people who come between.

It fails if a result is wrong or a target is missed.
"""

import argparse
import asyncio
import contextlib
import hashlib
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import openai
import orjson
import psutil

from tests.benchmarks.rig.load import Client, chat_request
from tests.benchmarks.rig.upstream import TOKENS_PER_SECOND
from tests.e2e.batches.site import CHAT, ENDED, Site, as_file, client_of, has_ended, submit, until
from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.load import through
from tests.support.processes import answers, free_port, running, wait_until
from tests.support.serve import serving
from tests.support.simulated import SimulatedEngine, words

LINES, LINE_BYTES, STREAMS = 50_000, 4000, 8
SLOTS, TOKEN_SECONDS = 16, 0.05
FULL_POOL_LINES, ARRIVALS = 320, 20
MB = 10**6

missed = []


def report(name, figure, target, is_met):
    print(f"{name:<66}{figure:>10}   target {target}{'' if is_met else ', MISSED'}", flush=True)
    missed.extend([] if is_met else [name])


def write_lines(path, count):
    """Each has exactly `LINE_BYTES`, of text that does not repeat."""
    chance = random.Random(0)

    def line(number, text):
        return as_file({f"{number:06}": {"model": "chat", "messages": [{"role": "user", "content": text}]}})

    room = LINE_BYTES - len(line(0, ""))
    with path.open("wb") as file:
        for number in range(count):
            file.write(line(number, chance.randbytes(room // 2).hex(" ", 3)[:room]))


class Bystanders:
    """Streams of another organisation, and a watch on the gateway's memory."""

    def __init__(self, served):
        # When each stream ended, and the most that one of its tokens was late.
        self.stalls, self.most_bytes = [], 0
        self._served, self._process = served, psutil.Process(served.process.pid)

    @contextlib.asynccontextmanager
    async def watching(self):
        key, self._is_watching = self._served.new_key("chem"), True
        async with asyncio.TaskGroup() as tasks:
            for number in range(STREAMS):
                tasks.create_task(self._stream(key, TOKENS_PER_SECOND + number))
            await asyncio.sleep(3)
            self.idle_bytes = self._process.memory_info().rss
            tasks.create_task(self._watch_memory())
            yield
            self._is_watching = False

    async def _stream(self, key, tokens):
        client, request = (
            await Client.connect(self._served.port),
            chat_request(key, tokens=tokens, stream=True),
        )
        while self._is_watching:
            gap = (await client.call(request, tokens)).longest_gap
            self.stalls.append((time.monotonic(), gap - 1 / TOKENS_PER_SECOND))
        client.close()

    def longest_stall(self, began, ended):
        """Of the streams that may have run in that time. Each lasts a little over a second."""
        return max((stall for at, stall in self.stalls if began <= at <= ended + 1.5), default=0)

    async def _watch_memory(self):
        while self._is_watching:
            self.most_bytes = max(self.most_bytes, self._process.memory_info().rss)
            await asyncio.sleep(0.02)


def upload_run_and_download(url, key, path, count):
    """Gives when each phase began and ended."""
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
    phases = {}

    @contextlib.contextmanager
    def phase(name):
        began = time.monotonic()
        yield
        phases[name] = began, time.monotonic()

    with phase("upload"), path.open("rb") as content:
        file = client.files.create(file=content, purpose="batch")
    with phase("run"):
        batch = client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
        while (batch := client.batches.retrieve(batch.id)).status not in ENDED:
            time.sleep(0.25)
    assert (batch.status, batch.request_counts.completed) == ("completed", count), batch
    with phase("download"):
        with client.files.with_streaming_response.content(batch.output_file_id) as output:
            names = [orjson.loads(line)["custom_id"] for line in output.iter_lines()]
        returned = hashlib.sha256()
        with client.files.with_streaming_response.content(file.id) as stored:
            for piece in stored.iter_bytes():
                returned.update(piece)
    assert len(names) == len(set(names)) == count
    with path.open("rb") as content:
        assert returned.digest() == hashlib.file_digest(content, "sha256").digest()
    return phases


async def one_file(folder, engine_url, count):
    with serving(folder, pool(capacity=64), model(engine_url, upstream="max_active = 64")) as served:
        write_lines(path := folder / "lines.jsonl", count)
        bystanders, work = Bystanders(served), (served.url, served.new_key(), path, count)
        # In a process of its own, or the SDK's work would be timed as the gateway's stalls.
        with ProcessPoolExecutor(1, get_context("spawn")) as researcher:
            researcher.submit(int).result()
            async with bystanders.watching():
                phases = await asyncio.wrap_future(researcher.submit(upload_run_and_download, *work))
    print(f"{count:,} lines, {count * LINE_BYTES / MB:g} MB")
    for name, (began, ended) in phases.items():
        stall = bystanders.longest_stall(began, ended)
        print(f"  {name}: {ended - began:.1f} s, with a stall of {stall * 1000:.0f} ms at most", flush=True)
    began, ended = phases["run"]
    return (ended - began) / count, bystanders


async def size(folder, scale):
    port, log, count = free_port(), folder / "engine.log", round(LINES * scale)
    with running([sys.executable, "-m", "tests.benchmarks.rig.upstream", port], log) as process:
        url = f"http://127.0.0.1:{port}"
        wait_until(lambda: answers(f"{url}/health"), process, log)
        small, _ = await one_file(folder / "small", url, count // 10)
        large, bystanders = await one_file(folder / "large", url, count)
    growth = (bystanders.most_bytes - bystanders.idle_bytes) / MB
    stall = max(stall for _, stall in bystanders.stalls)
    report("The gateway grows by", f"{growth:.0f} MB", "under 60 MB", growth < 60)
    report("The longest stall of a stream", f"{stall * 1000:.0f} ms", "under 100 ms", stall < 0.1)
    name = (
        f"Time for a line: {large * 1000:.2f} ms at {count:,}, over {small * 1000:.2f} ms at {count // 10:,}"
    )
    report(name, f"{large / small:.2f}", "1.2 at most", large / small <= 1.2)


@contextlib.asynccontextmanager
async def paced_pool(folder):
    engine = await SimulatedEngine(slots=SLOTS, token_seconds=TOKEN_SECONDS, answer=words(400)).start()
    try:
        with Site(folder, pool(capacity=SLOTS), model(engine.url, upstream=f"max_active = {SLOTS}")) as site:
            served = await site.start()
            async with client_of(served, served.new_key()) as client:
                yield engine, served, client
    finally:
        await engine.stop()


def lines_lasting(count, least_seconds, most_seconds):
    chance, messages = random.Random(0), [{"role": "user", "content": "Count."}]
    lengths = (round(chance.uniform(least_seconds, most_seconds) / TOKEN_SECONDS) for _ in range(count))
    bodies = ({"model": "chat", "messages": messages, "max_tokens": tokens} for tokens in lengths)
    return as_file({str(number): body for number, body in enumerate(bodies)})


async def busy(folder, scale):
    count = max(3 * SLOTS, round(FULL_POOL_LINES * scale))
    async with paced_pool(folder) as (engine, _, client):
        batch = await until(client, await submit(client, lines_lasting(count, 0.5, 2.5)), has_ended, pause=1)
    assert batch.request_counts.completed == count, batch
    # After the last line has begun, there is nothing left to fill a slot with.
    since, *_, last = sorted(run.began_at for run in engine.generations)
    used = sum(min(run.ended_at, last) - run.began_at for run in engine.generations) / SLOTS / (last - since)
    report(
        f"One batch of {count} lines keeps {SLOTS} slots busy", f"{used:.1%}", "95% at least", used >= 0.95
    )


async def first_tokens(route, user, count):
    """One request after another, with time between them for the batch to take the slot back."""
    chance, waits = random.Random(0), []
    for _ in range(count):
        await asyncio.sleep(chance.uniform(0.2, 0.6))
        result = await route.send(user, stream=True, max_tokens=2)
        assert result.whole, result
        waits.append(result.first_byte_at - result.sent_at)
    return waits


async def interactive(folder, scale):
    count = max(3, round(ARRIVALS * scale))
    teams = {"teammate": "nlp", "neighbour": "vision", "stranger": "chem"}
    async with paced_pool(folder) as (engine, served, client), through(served, **teams) as route:
        idle = statistics.median(await first_tokens(route, "teammate", count))
        batch = await submit(client, lines_lasting(20 * SLOTS, 10, 20))
        for user, whose in zip(teams, ("its own team", "another team", "another organisation"), strict=True):
            await eventually(lambda: engine.running == SLOTS)
            late = max(await first_tokens(route, user, count)) - idle
            name = f"Worst of {count} from {whose}, later than on an idle pool"
            report(name, f"{late:.3f} s", "0.3 s at most", late <= 0.3)
        batch = await client.batches.retrieve(batch.id)
    assert (batch.status, batch.request_counts.failed) == ("in_progress", 0), batch
    assert any(run.resumed_at for run in engine.generations), "no line was paused"


PARTS = {"size": size, "busy": busy, "interactive": interactive}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--scale", type=float, default=1, help="a fraction of the lines and the requests")
    options = parser.parse_args()
    for name in options.only or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(PARTS[name](Path(folder), options.scale))
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
