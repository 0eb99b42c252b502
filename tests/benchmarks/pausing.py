"""Pausing through `serve` with the official SDK, on the real llama-server and on vLLM's own server.

It fails if an answer is wrong, or an owner is dispatched late. vLLM's text is scripted, at 20 ms a token.
"""

import argparse
import asyncio
import contextlib
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import django

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
django.setup()

from llmflow.core.config.schema import Limits  # noqa: E402
from proxy.engines.client import EngineClient  # noqa: E402
from proxy.engines.facts import identify  # noqa: E402
from proxy.engines.resume_probes import Outcome, probe_resuming  # noqa: E402
from tests.e2e.pausing import checks  # noqa: E402
from tests.e2e.pausing.clients import RECLAIM_AFTER, site_on  # noqa: E402
from tests.e2e.pausing.cutter import cutter_before  # noqa: E402
from tests.e2e.pausing.engines import real_engines  # noqa: E402
from tests.support.clock import eventually  # noqa: E402
from tests.support.configuration import ENGINE_KEY  # noqa: E402
from tests.support.load import straight_to  # noqa: E402

TOKENS = {"vllm": 300, "llamacpp": 100}
ROUNDS = 3
MAX_LATENESS = 0.2
MAX_RELEASE_SECONDS = 10


async def owners(folder, engines):
    engine, found = engines[0], []
    async with site_on(folder, engine.kind, engine.url) as site:
        for _ in range(ROUNDS):
            found += await checks.owners_pause_borrowers(site, engine, TOKENS[engine.kind])
    late = max(record["queue_ms"] / 1000 for _, record in found) - RECLAIM_AFTER
    first = max(call.first_at - call.sent_at for call, _ in found) - RECLAIM_AFTER
    print(f"{len(found)} owners, past reclaim_after at worst: dispatch {late:.3f} s, token {first:.2f} s")
    assert late <= MAX_LATENESS


async def cuts(folder, engines, settings=""):
    engine = engines[0]
    async with (
        cutter_before(engine.url) as cutter,
        site_on(folder, engine.kind, cutter.url, settings=settings) as site,
    ):
        for name, body in engine.hard_answers().items():
            cold = {"extra_body": body.get("extra_body", {}) | {"cache_prompt": False}}
            asked = body if settings else body | cold
            uncut, results = await checks.cut_everywhere(site, cutter, engine.kind, asked)
            assert all(
                part in uncut.content for part in ("🙂", "你好", "\n    if", "vector<function<void")
            ), uncut.answer
            assert (bool(uncut.thought), bool(uncut.call)) == ("messages" in body, "tools" in body), (
                uncut.answer
            )
            different = [(kept, call) for kept, call in results if call.answer != uncut.answer]
            print(f"{name}: {len(results) - len(different)} of {len(results)} cuts gave the uncut answer")
            for kept, call in different:
                print(f"  after {kept[-20:]!r}: {call.answer}, not {uncut.answer}")


async def release(folder, engines):
    """Straight to an engine whose other slot streams: how much longer one waits than for a free slot."""
    endless = {"max_tokens": 900, "ignore_eos": True, "cache_prompt": False}
    long_prompt = [{"role": "user", "content": "one two " * 400}]
    cases = {
        "a free slot": None,
        "a stream": endless | {"stream": True},
        "a plain request": endless,
        "a stream in its prompt": endless | {"stream": True, "max_tokens": 99, "messages": long_prompt},
    }
    if engines[0].kind == "vllm":
        # Its scripted model reads any prompt in one step.
        del cases["a stream in its prompt"]
    free = 0
    for name, fields in cases.items():
        waits = [await _wait_after_dropping(engines[0].url, endless, fields) for _ in range(ROUNDS)]
        if fields:
            shown = [
                f"{wait - free:.2f} s" if wait < MAX_RELEASE_SECONDS else f"over {wait} s" for wait in waits
            ]
            print(f"giving up the slot of {name}: {', '.join(shown)}")
        else:
            free = statistics.median(waits)


async def _wait_after_dropping(url, endless, fields):
    async with straight_to(url) as route:
        route.send("other", stream=True, **endless)
        await eventually(lambda: route.results and route.results[0].first_byte_at)
        if fields:
            dropped = route.send("dropped", **fields)
            await asyncio.sleep(0.5 if "messages" in fields else 3)
            dropped.cancel()
        began, wait = time.monotonic(), MAX_RELEASE_SECONDS
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(route.send("next", max_tokens=1), MAX_RELEASE_SECONDS)
            wait = time.monotonic() - began
    # llama-server sees that a plain request's client has left only once it is sending nothing.
    await asyncio.sleep(2)
    return wait


async def losses(folder, engines):
    kind, urls = engines[0].kind, [engine.url for engine in engines]
    # A stream leaves a draining server only for a free slot.
    for name, each in [("drained", 1), ("killed", 2)]:
        async with site_on(folder / name, kind, *urls) as site:
            lose = (
                engines[0].kill if name == "killed" else lambda site=site: checks.drain_first(site, engines)
            )
            moved = await checks.streams_outlive_a_server(site, engines, TOKENS[kind], lose, each)
        print(f"one of two servers {name}: all {2 * each} streams whole, {len(moved)} of them moved")


async def faulty_parser(folder):
    with real_engines("vllm", folder, parsers=["deepseek_v4"]) as (engine,):
        client = EngineClient(engine.url, Limits())
        finding = await probe_resuming(
            client, ENGINE_KEY, await identify(client, ENGINE_KEY, 10), "smollm2", "chat"
        )
        client.close()
    print(f"deepseek_v4 without a tool parser: {finding.outcome.name.lower()}, since {finding.reason}")
    assert finding.outcome is Outcome.FAILED


# In this order, since the last kills a server.
PARTS = {
    "owners": owners,
    "cuts": cuts,
    "warm-cuts": partial(cuts, settings='cache_isolation = "none"'),
    "release": release,
    "losses": losses,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=TOKENS, action="append")
    parser.add_argument("--only", choices=PARTS, action="append")
    options = parser.parse_args()
    parts = [name for name in PARTS if name in (options.only or PARTS)]
    for kind in options.engine or TOKENS:
        print(kind)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            with real_engines(kind, folder / "engines", count=1 + ("losses" in parts)) as engines:
                for part in parts:
                    asyncio.run(PARTS[part](folder / part, engines))
            if kind == "vllm" and not options.only:
                asyncio.run(faulty_parser(folder / "faulty"))


if __name__ == "__main__":
    main()
