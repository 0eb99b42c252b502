"""Two replicas on PostgreSQL and Redis under steady load, with a tenth of the clients hanging up.

It fails if a replica's memory, tasks or descriptors grow, if a request fails, or if the ledger is wrong.
"""

import argparse
import asyncio
import os
import signal
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

import django
import psutil

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
django.setup()

from tests.support.clock import eventually  # noqa: E402
from tests.support.installation import installed, under_load  # noqa: E402

SAMPLES = 100
# How far the median of the run's last fifth may be above that of its second. The first is for warming up.
ALLOWED_GROWTH = {"memory, MiB": 4, "tasks": 12, "descriptors": 12}

# `manage.py`, which on SIGUSR1 notes how many tasks it has.
COUNTING = """
import asyncio, pathlib, signal, sys
from llmflow.cli import main
note = pathlib.Path(sys.argv[-1]).with_name("tasks")
signal.signal(signal.SIGUSR1, lambda *_: note.write_text(f"{len(asyncio.all_tasks())}\\n"))
main()
"""


async def sample(replica):
    note = replica.config_path.with_name("tasks")
    note.write_text("")
    replica.process.send_signal(signal.SIGUSR1)
    tasks = int(await eventually(note.read_text))
    process = psutil.Process(replica.process.pid)
    return dict(
        zip(ALLOWED_GROWTH, (process.memory_info().rss / 2**20, tasks, process.num_fds()), strict=True)
    )


async def soak(site, minutes, clients):
    samples = {name: [] for name in site.replicas}
    async with under_load(site, clients, pause=0.25, tokens=20) as traffic:
        for _ in range(SAMPLES):
            await asyncio.sleep(minutes * 60 / SAMPLES)
            for name, replica in site.replicas.items():
                samples[name].append(await sample(replica))
        finished = traffic.results[: -10 * clients]
    return samples, Counter(result.ending for result in finished)


def growth(samples):
    """Prints each measure, and yields those that grew."""
    fifth = SAMPLES // 5
    for name, taken in samples.items():
        for measure, allowed in ALLOWED_GROWTH.items():
            medians = [
                statistics.median(one[measure] for one in taken[start : start + fifth])
                for start in range(0, SAMPLES, fifth)
            ]
            print(
                f"replica {name}, {measure}, in each fifth: {', '.join(f'{value:.1f}' for value in medians)}"
            )
            if medians[-1] - medians[1] > allowed:
                yield f"replica {name} grew in {measure}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=16)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, installed(Path(folder)) as site:
        for name in "ab":
            site.start_replica(name, command=[sys.executable, "-c", COUNTING])
        site.open_accounts()
        samples, endings = asyncio.run(soak(site, options.minutes, options.clients))
    print(f"{endings.total():,} requests: {dict(endings)}. The ledger agrees, and nothing is still held.")
    problems = [
        *growth(samples),
        *(f"requests ended in {ending}" for ending in set(endings) - {"whole", "left"}),
    ]
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
