"""The capacity that is measured from the KV cache of vLLM's real server, and whether that many really fit.

vLLM runs up to eight sequences, in a cache of 40 blocks of 16 tokens.
"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.joining.jobs import pool_on
from tests.support.configuration import model
from tests.support.real import engine_server
from tests.support.serve import serving

SEQUENCES = 8
# With its prompt, three of these fit and four do not.
LONG = {"model": "chat", "prompt": "Go", "max_tokens": 190, "ignore_eos": True}


def preemptions(url):
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False).text)
    samples = [sample for family in families for sample in family.samples]
    return int(sum(sample.value for sample in samples if sample.name == "vllm:num_preemptions_total"))


async def preempted_by(served, url, count, *teams):
    """Sends `count` long requests at once for each team in turn."""
    before = preemptions(url)
    for team in teams:
        headers = {"authorization": f"Bearer {served.new_key(team)}"}
        async with httpx.AsyncClient(headers=headers, trust_env=False, timeout=300) as client:
            calls = [client.post(f"{served.url}/v1/completions", json=LONG) for _ in range(count)]
            for response in await asyncio.gather(*calls):
                response.raise_for_status()
    return preemptions(url) - before


def show(served, when):
    (server,) = (pool := pool_on(served))["servers"]
    print(f"{when:22}{pool['capacity']}  {server['capacity_reason']}")
    return pool["capacity"]


def until_below(served, capacity):
    deadline = time.monotonic() + 60
    while pool_on(served)["capacity"] >= capacity and time.monotonic() < deadline:
        time.sleep(0.5)


def main(folder):
    sizes = "--num-gpu-blocks-override", 40, "--max-num-seqs", SEQUENCES
    with engine_server("vllm-server", folder / "vllm.log", *sizes, timeout=900) as url:
        parts = 'pool "main" {}', model(url, upstream=f"max_active = {SEQUENCES}")
        with serving(folder, *parts) as served:
            at_first = show(served, "with no requests")
            asyncio.run(preempted_by(served, url, SEQUENCES, "nlp", "chem"))
            until_below(served, SEQUENCES)
            show(served, "after long requests")
        with serving(folder, *parts) as served:
            until_below(served, SEQUENCES)
            measured = show(served, "after a restart")
            within, beyond = (
                asyncio.run(preempted_by(served, url, n, "nlp")) for n in (measured, measured + 1)
            )
    print(f"preemptions: {within} with {measured} long requests at once, {beyond} with {measured + 1}")
    return at_first == SEQUENCES and within == 0 < beyond


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if main(Path(folder)) else "llmflow missed its target")
