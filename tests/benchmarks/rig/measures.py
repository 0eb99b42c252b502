"""The measurements. Each takes running contenders, and gives figures in seconds and bytes."""

import asyncio
import contextlib
import random
import statistics
import time
from itertools import cycle

from tests.benchmarks.rig.load import Client, TimingClient
from tests.benchmarks.rig.upstream import TOKENS_PER_SECOND

WARM_UP_ROUNDS = 30
# A proxy goes on working after its last byte. On few cores, that would be timed as the next one's delay.
PAUSE_SECONDS = 0.004


@contextlib.asynccontextmanager
async def connections(contender, count, kind=Client):
    clients = [await kind.connect(contender.port) for _ in range(count)]
    try:
        yield clients
    finally:
        for client in clients:
            client.close()


def percentile(samples, rank):
    return statistics.quantiles(samples, n=100, method="inclusive")[rank - 1]


async def added_latency(direct, contenders, rounds, *, timing="total", **fields):
    """Each contender's p50 and p99, less the direct call's. A round calls all of them, in a new order."""
    everyone, order = [direct, *contenders], random.Random(0)
    samples = {contender: [] for contender in everyone}
    async with contextlib.AsyncExitStack() as stack:
        clients = {each: (await stack.enter_async_context(connections(each, 1)))[0] for each in everyone}
        requests = {each: cycle([each.request(key, **fields) for key in each.keys]) for each in everyone}
        for number in range(-WARM_UP_ROUNDS, rounds):
            for contender in order.sample(everyone, len(everyone)):
                answer = await clients[contender].call(next(requests[contender]))
                if number >= 0:
                    samples[contender].append(getattr(answer, timing))
                await asyncio.sleep(PAUSE_SECONDS)
    return {
        contender.name: [
            percentile(samples[contender], rank) - percentile(samples[direct], rank) for rank in (50, 99)
        ]
        for contender in contenders
    }


async def cpu_per_token(contender, streams=256, seconds=4):
    """Everything that the process spends on the streams, their start and their accounting included."""
    tokens = seconds * TOKENS_PER_SECOND
    async with connections(contender, streams) as clients:
        requests = [
            contender.request(key, tokens=tokens, stream=True, user="prose")
            for key in contender.some_keys(streams)
        ]
        before = contender.cpu_seconds()
        await asyncio.gather(
            *(client.call(request, tokens) for client, request in zip(clients, requests, strict=True))
        )
        await asyncio.sleep(0.6)
        return (contender.cpu_seconds() - before) / (streams * tokens)


async def token_delay(contender, streams=512, seconds=6):
    """The 99th percentile of a token's way from the upstream to its client, while all the streams run."""
    tokens = seconds * TOKENS_PER_SECOND

    async def stream(number, client, key):
        # Over a second, as no crowd of people presses its keys in the same millisecond.
        await asyncio.sleep(number / streams)
        await client.call(contender.request(key, tokens=tokens, stream=True, user="timed"), tokens)

    async with connections(contender, streams, TimingClient) as clients:
        await asyncio.gather(*map(stream, range(streams), clients, contender.some_keys(streams)))
        return percentile([delay for client in clients for delay in client.delays], 99)


async def requests_per_second(contender, seconds=3, concurrency=32):
    async def keep_calling(client, key):
        request, calls = contender.request(key), 0
        while time.perf_counter() < started + seconds:
            await client.call(request)
            calls += 1
        return calls

    async with connections(contender, concurrency) as clients:
        started = time.perf_counter()
        calls = await asyncio.gather(*map(keep_calling, clients, contender.some_keys(concurrency)))
        return sum(calls) / (time.perf_counter() - started)


async def memory_per_stream(contender, streams=2000, at_once=100):
    before = contender.resident_bytes()
    request = contender.request(contender.keys[0], tokens=2, stream=True, user="hold")
    async with connections(contender, streams) as clients, asyncio.timeout(60):
        for start in range(0, streams, at_once):
            batch = clients[start : start + at_once]
            for client in batch:
                client.send(request)
            while not all(client.answer.first_token for client in batch):
                await asyncio.sleep(0.01)
        return (contender.resident_bytes() - before) / streams


async def longest_stall(contender, disturb, streams=32, seconds=4):
    """The longest that any stream's next token was late, while `disturb` is called over and over."""
    tokens = seconds * TOKENS_PER_SECOND
    request = contender.request(contender.keys[0], tokens=tokens, stream=True)
    async with connections(contender, streams) as clients:
        answers = asyncio.gather(*(client.call(request, tokens) for client in clients))
        while not answers.done():
            await asyncio.to_thread(disturb)
        return max(answer.longest_gap for answer in await answers) - 1 / TOKENS_PER_SECOND


async def until_idle(contender):
    """Workers start one after another, and the first answers before the last has loaded."""
    before = -1.0
    while (used := contender.cpu_seconds()) - before > 0.3:
        before = used
        await asyncio.sleep(1)
