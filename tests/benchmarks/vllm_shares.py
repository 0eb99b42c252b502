"""The order and the owner's return on vLLM's real scheduler, beside two controls sent straight to it.

vLLM runs two sequences, at a scripted 20 ms a token. North owns both, so south only borrows.
"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.load import next_to_start, straight_to, through
from tests.support.real import engine_server
from tests.support.serve import serving

TOKENS = 300
LONG = {"max_tokens": TOKENS, "ignore_eos": True}
RECLAIM_AFTER = 2.0
WHO = {"late": "the owner", "flood": "the flood"}
WAITING, RUNNING = "vllm:num_requests_waiting", "vllm:num_requests_running"


async def runs(engine, count):
    async def holds():
        return (await engine.metric(RUNNING), await engine.metric(WAITING)) == (count, 0)

    await eventually(holds)


async def measure(route, engine, waiting, borrower):
    """Who goes next, the seconds to the owner's first token, and the tokens that each borrower got."""
    following = await next_to_start(route, waiting, borrower, LONG)
    await route.leave()
    await runs(engine, 0)

    borrowers = [route.send("flood", **borrower) for _ in range(2)]
    await runs(engine, 2)
    asked_at = time.monotonic()
    owner = await route.send("late", stream=True, max_tokens=5)
    tokens = [(await request).json()["usage"]["completion_tokens"] for request in borrowers]
    await runs(engine, 0)
    return following, owner.first_byte_at - asked_at, tokens


async def compare(url, served):
    rows = {}
    async with straight_to(url) as engine:
        for name, borrower in {"no priorities": LONG, "priorities alone": LONG | {"priority": 10}}.items():
            async with straight_to(url) as route:
                rows[name] = await measure(route, engine, lambda: engine.metric(WAITING), borrower)
        async with through(served, flood="chem", late="nlp") as route:
            rows["llmflow"] = await measure(route, engine, route.queued, LONG)
    return rows


def main(folder):
    with engine_server("vllm-server", folder / "vllm.log", timeout=900) as url:
        settings = pool(capacity=2, extra=f'reclaim_after = "{RECLAIM_AFTER}s"')
        with serving(folder, settings, model(url, upstream="max_active = 2")) as served:
            rows = asyncio.run(compare(url, served))

    print(f"{'':18}{'freed slot goes to':20}{'owner starts after':20}borrowers' tokens of {TOKENS}")
    for name, (following, seconds, tokens) in rows.items():
        print(f"{name:18}{WHO[following]:20}{f'{seconds:.2f} s':20}{tokens}")
    following, seconds, tokens = rows["llmflow"]
    return following == "late" and seconds <= RECLAIM_AFTER + 0.5 and tokens == [TOKENS] * 2


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if main(Path(folder)) else "llmflow missed its target")
