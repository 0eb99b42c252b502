"""How much prompt text the engines compute again when agents' conversations grow, beside SMG.

Everything that it reports is a count. With --vllm it checks the hits on two of vLLM's real servers instead.
"""

import argparse
import asyncio
import contextlib
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

import aiohttp

from tests.benchmarks.rig.contenders import Rig
from tests.benchmarks.rig.routers import READY_PATH, ROUTERS_MODEL, SMG_VERSION, install_routers, smg_command
from tests.benchmarks.vllm_clients import START_SECONDS, cache_hits
from tests.e2e.clients import Clients
from tests.support.configuration import model, pool
from tests.support.engine import FakeEngine, answer
from tests.support.processes import answers, free_port, running, wait_until
from tests.support.real import engine_server
from tests.support.serve import serving

SERVERS, SLOTS, AGENTS = 8, 16, 32
MOST_OF_SMG, MOST_OF_MEAN = 1.05, 1.4
# In characters. A block is 16 tokens, as in vLLM.
BLOCK, SYSTEM_PROMPT, TASK, TOOL_RESULT = 64, 6000, 400, (500, 3500)
PREFILL_SECONDS, ANSWER_SECONDS, TOOL_SECONDS = 1 / 40_000, (0.2, 0.6), (0.0, 0.4)
VLLM_BLOCK = 16


class CachingEngine(FakeEngine):
    """Keeps every whole block of every prompt, and takes time for the rest."""

    def __init__(self, seed):
        super().__init__()
        self.pose_as("vllm", context=131_072)
        self.reply, self._blocks, self._chance = self._serve, set(), random.Random(seed)
        self.asked = self.computed = 0

    async def _serve(self, request):
        body = await request.json()
        text = "".join(f"<{turn['role']}>{turn['content']}" for turn in body["messages"])
        blocks = [hash(body.get("cache_salt"))]
        for start in range(0, len(text) - BLOCK + 1, BLOCK):
            blocks.append(hash((blocks[-1], text[start : start + BLOCK])))
        cached = BLOCK * len(self._blocks.intersection(blocks[1:]))
        self.asked, self.computed = self.asked + len(text), self.computed + len(text) - cached
        await asyncio.sleep((len(text) - cached) * PREFILL_SECONDS)
        self._blocks.update(blocks)
        await asyncio.sleep(self._chance.uniform(*ANSWER_SECONDS))
        return await answer(prompt=len(text) // 4, cached=cached // 4)(request)


def text_of(length, chance):
    return "".join(chance.choices("etaoin shrdlu ", k=length))


async def converse(session, gateways, number, turns, fields):
    chance = random.Random(number)
    messages = [{"role": "system", "content": text_of(SYSTEM_PROMPT, random.Random("system"))}]
    for turn in range(turns):
        await asyncio.sleep(chance.uniform(*TOOL_SECONDS))
        length = chance.randint(*TOOL_RESULT) if turn else TASK
        messages.append({"role": "user", "content": text_of(length, chance)})
        url = gateways[(number + turn) % len(gateways)]
        async with session.post(f"{url}/v1/chat/completions", json=fields | {"messages": messages}) as reply:
            messages.append((await reply.json())["choices"][0]["message"])


@contextlib.contextmanager
def smg(policy, folder, urls):
    port, log = free_port(), folder / "smg.log"
    with running(smg_command(port, urls, policy), log) as process:
        wait_until(lambda: answers(f"http://127.0.0.1:{port}{READY_PATH}"), process, log)
        yield [f"http://127.0.0.1:{port}"], "none", {"model": ROUTERS_MODEL}


@contextlib.contextmanager
def llmflow(folder, urls, replicas=1, **fields):
    parts = [pool(capacity=SERVERS * SLOTS), model(*urls, upstream=f"max_active = {SLOTS}")]
    with contextlib.ExitStack() as stack:
        if replicas > 1:
            parts.append(stack.enter_context(Rig(folder)).shared_services()[0])
        started = [stack.enter_context(serving(folder / str(number), *parts)) for number in range(replicas)]
        for served in started:
            wait_until(partial(answers, f"{served.url}/healthz"), served.process, served.log)
        yield [served.url for served in started], started[0].new_key(), {"model": "chat"} | fields


async def measure(name, contender, turns):
    """Gives the part of all prompt text that was computed, and each server's requests over the mean."""
    engines = [await CachingEngine(seed).start() for seed in range(SERVERS)]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        # On a thread, since a contender that is starting asks the engines about themselves.
        start = partial(stack.enter_context, contender(Path(folder), [engine.url for engine in engines]))
        gateways, key, fields = await asyncio.to_thread(start)
        headers = {"authorization": f"Bearer {key}"}
        async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as session:
            await asyncio.gather(
                *(converse(session, gateways, each, turns, fields) for each in range(AGENTS))
            )
        await asyncio.to_thread(stack.close)
    for engine in engines:
        await engine.stop()
    counts = [len(engine.received) for engine in engines]
    assert sum(counts) == AGENTS * turns, counts
    computed = sum(engine.computed for engine in engines) / sum(engine.asked for engine in engines)
    loads = [count * SERVERS / sum(counts) for count in counts]
    print(f"| {name} | {computed:.1%} | {max(loads):.2f} | {min(loads):.2f} |", flush=True)
    return computed, loads


async def compare(turns):
    """Gives the targets that were missed."""
    print("| Router | Prompt text computed | Busiest server | Least busy |\n|---|---|---|---|")
    await measure(f"SMG {SMG_VERSION}, `round_robin`", partial(smg, "round_robin"), turns)
    smgs, _ = await measure(f"SMG {SMG_VERSION}, `cache_aware`", partial(smg, "cache_aware"), turns)
    missed = []
    for name, replicas in [("llmflow", 1), ("llmflow, two replicas", 2)]:
        computed, loads = await measure(name, partial(llmflow, replicas=replicas), turns)
        if computed > MOST_OF_SMG * smgs or max(loads) > MOST_OF_MEAN:
            missed.append(f"{name}: {computed / smgs:.2f} times SMG's work, {max(loads):.2f} times the mean")
    name = "llmflow, one `prompt_cache_key` for all"
    _, loads = await measure(name, partial(llmflow, prompt_cache_key="hot"), turns)
    return missed + [f"{name}: a server got no request"] * (min(loads) == 0)


def check_on_vllm(conversations=7, turns=4):
    """They speak in a new order in each round, so that no order of servers would find their caches."""
    chance, missed, hits, earlier_tokens = random.Random(0), [], 0, 0
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        logs = [Path(name) / f"vllm-{number}.log" for number in range(2)]
        urls = [stack.enter_context(engine_server("vllm-server", log, timeout=START_SECONDS)) for log in logs]
        parts = pool(extra="pause_streams = false"), model(*urls, upstream="max_active = 2")
        client = Clients(stack.enter_context(serving(Path(name) / "serve", *parts))).openai
        histories = [
            [{"role": "system", "content": "You are a careful agent."}] for _ in range(conversations)
        ]
        lengths, before = [0] * conversations, [cache_hits(url) for url in urls]
        for turn in range(turns):
            for number in chance.sample(range(conversations), conversations):
                histories[number].append({"role": "user", "content": text_of(120, chance)})
                reply = client.chat.completions.create(model="chat", messages=histories[number], max_tokens=4)
                histories[number].append({"role": "assistant", "content": reply.choices[0].message.content})
                cached = reply.usage.prompt_tokens_details.cached_tokens
                if cached < lengths[number] // VLLM_BLOCK * VLLM_BLOCK:
                    missed.append(
                        f"turn {turn} of conversation {number}: {cached} of {lengths[number]} cached"
                    )
                if turn:
                    hits, earlier_tokens = hits + cached, earlier_tokens + lengths[number]
                lengths[number] = reply.usage.prompt_tokens
        counted = [cache_hits(url) - earlier for url, earlier in zip(urls, before, strict=True)]
    later = conversations * (turns - 1)
    print(f"{later - len(missed)} of {later} later turns found every whole block of the turn before.")
    print(f"They had {hits} cached tokens, after turns of {earlier_tokens}. Hits by server: {counted}")
    return missed + ["a server had no hit"] * (min(counted) == 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=12)
    parser.add_argument("--vllm", action="store_true")
    arguments = parser.parse_args()
    if arguments.vllm:
        missed = check_on_vllm()
    else:
        install_routers()
        missed = asyncio.run(compare(arguments.turns))
    sys.exit("\n".join(f"Missed: {target}" for target in missed) or None)


if __name__ == "__main__":
    main()
