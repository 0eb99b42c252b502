"""Shares, starvation and lost work, live through `serve`, with one process and with three replicas.

Each case has a pool of its own, and all run side by side. docs/reference/measurements.md has the figures.
Exits with 1 if a target is missed.
"""

import argparse
import asyncio
import contextlib
import gc
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import uvloop

from llmflow.server.open_files import allow_many_sockets
from tests.benchmarks.rig.labs import SLOTS, Lab, Pool
from tests.support.real import postgres_server
from tests.support.redis import running_redis
from tests.support.serve import serving

ORGS = """
master_key_file     = "master.key"
cache_salt_key_file = "salt.key"

org "north" {
  share = 0.72
  team "nlp" {}
  team "vision" {}
  team "speech" { weight = 2 }
}
org "south" {
  share = 0.25
  team "chem" {}
  team "bio" {}
}
org "east" {
  share = 0.03
  team "law" {}
}
"""
LAYOUTS = {"one process": 1, "three replicas": 3}
WARM_UP_SECONDS, RECLAIM_AFTER = 5, 2
MOST_POINTS_OFF, MOST_LOST, LEAST_BUSY = 3, 0.03, 0.95
LONG, BRIEF, BOTH = (20, 40), (0.75, 1.25), (0, 1)


@dataclass
class Case:
    labs: list
    # Each takes the pool and the times between which it is measured, and yields rows of the table.
    checks: list
    states_max_active: bool = True


def shares(title, *parts, **options):
    """Each part is a name, its share of the slot time, and its labs."""

    def check(pool, since, until):
        # From the first request: what someone takes of the empty pool during the warm-up is repaid after it.
        held = pool.slot_seconds(0, until)
        for name, share, *labs in parts:
            got = 100 * sum(held[lab] for lab in labs) / held.total()
            # A share of 3% would be within 3 points if it got nothing.
            low, high = max(share - MOST_POINTS_OFF, share / 2), share + MOST_POINTS_OFF
            yield f"{title}: {name}", f"{low:.3g} to {high:.3g}%", f"{got:.1f}%", low <= got <= high

    return Case([lab for _, _, *labs in parts for lab in labs], [check], **options)


def organisations(title, south=None, **options):
    parts = [("72%", 72, Lab("nlp", 18)), ("25%", 25, Lab("chem", 24, fields=south or {}))]
    return shares(title, *parts, ("3%", 3, Lab("law", 4)), **options)


def quiet(team, **options):
    return Lab(team, 1, seconds=(0.5, 1), thinks=(4, 7), **options)


def starts(title, lab, *floods, within=RECLAIM_AFTER + 0.5, **options):
    def check(pool, since, until):
        waits = pool.waits(lab, since, until)
        longest = max(waits, default=until - since)
        yield f"{title}: longest wait", f"{within} s", f"{longest:.2f} s of {len(waits)}", longest <= within

    return Case([lab, *floods], [check], **options)


def behind_batch(title, team):
    batch = Lab("nlp", 20, seconds=(5, 15), fields={"service_tier": "flex"})

    def check(pool, since, until):
        runs = [runs for call, runs in pool.runs().items() if call.lab is batch and call.is_whole]
        count = sum(len(attempts) > 1 for attempts in runs)
        yield f"{title}: batch answers that gave way and finished", "some", str(count), count > 0

    case = starts(title, quiet(team), batch, within=0.3)
    case.checks.append(check)
    return case


def contention():
    def check(pool, since, until):
        stops = sum(len(runs) - 1 for runs in pool.runs().values())
        lost, busy = pool.lost_fraction(), pool.slot_seconds(since, until).total() / SLOTS / (until - since)
        yield "Contention: lost work", "under 3%", f"{lost:.1%} in {stops} stops", stops and lost < MOST_LOST
        yield "Contention: busy", "95%", f"{busy:.1%}", busy >= LEAST_BUSY

    return Case([Lab("chem", 20, seconds=(10, 30)), Lab("nlp", 12, thinks=(0, 12))], [check])


CASES = {
    "orgs": organisations("Organisations"),
    # Its share serves one request in 8 s, so some of its 24 clients time out in a run of over 120 s.
    "wide": organisations("The 25% sends n = 8", south={"n": 8}),
    "defaults": organisations("No max_active", states_max_active=False),
    "teams": shares(
        "Teams",
        ("weight 1, many clients", 25, Lab("nlp", 32)),
        ("weight 1", 25, Lab("vision", 8)),
        ("weight 2", 50, Lab("speech", 12)),
    ),
    "people": shares("People", *((f"{count} clients", 100 / 3, Lab("nlp", count)) for count in (8, 12, 32))),
    "models": shares(
        "Two models",
        ("72% on both", 72, Lab("nlp", 24, models=BOTH)),
        ("a lab of the 25% on one", 12.5, Lab("chem", 16)),
        ("its sibling on the other", 12.5, Lab("bio", 4, models=(1,))),
        ("3% on both", 3, Lab("law", 4, models=BOTH)),
    ),
    "owner": starts("An owner behind long streams", quiet("nlp"), Lab("chem", 20, LONG)),
    "owner-defaults": starts(
        "The same with no max_active", quiet("nlp"), Lab("chem", 20, LONG), states_max_active=False
    ),
    "sibling-wide": starts("A sibling sends n = 2", quiet("vision", fields={"n": 2}), Lab("nlp", 32, BRIEF)),
    "sibling-embeds": starts("A sibling embeds 64 inputs", quiet("vision", embeds=64), Lab("nlp", 32, BRIEF)),
    "sibling-model": starts(
        "A sibling on another model",
        quiet("bio", models=(1,)),
        Lab("chem", 12, LONG),
        Lab("nlp", 24, LONG, models=BOTH),
    ),
    "sibling-plain": starts(
        "A sibling behind long plain requests",
        quiet("vision"),
        Lab("nlp", 20, LONG, fields={"stream": False}),
    ),
    "person": starts("A person behind a teammate's streams", quiet("nlp"), Lab("nlp", 20, LONG)),
    "batch-own": behind_batch("Interactive behind its organisation's batch", "vision"),
    "batch-other": behind_batch("Interactive behind another's batch", "chem"),
    "contention": contention(),
}


def start_gateways(stack, folder, count, hcl):
    if count > 1:
        (folder / "dsn").write_text(stack.enter_context(postgres_server()).new_database())
        (folder / "secret.key").write_text("test-secret-key-0123456789abcdefghijk")
        hcl += stack.enter_context(running_redis(folder / "redis")).hcl
        hcl += '\nsecret_key_file = "../secret.key"\nstore {\nkind = "postgres"\ndsn_file = "../dsn"\n}'
    return [stack.enter_context(serving(folder / str(number), hcl, base=ORGS)) for number in range(count)]


def make_keys(gateway, pools):
    keys = {}
    for number, lab in enumerate(lab for pool in pools for lab in pool.labs):
        gateway.admin("POST", "users", {"name": f"person-{number}"}).raise_for_status()
        keys[lab] = gateway.new_key(lab.team, owner=f"person-{number}")
    return keys


async def longest_stall(until):
    """Of this process, which is both the clients and the engines. It adds to the waits that it measures."""
    longest = 0
    while (before := time.monotonic()) < until:
        await asyncio.sleep(0.02)
        longest = max(longest, time.monotonic() - before - 0.02)
    return longest


async def measure(cases, replicas, seconds):
    """Gives the rows of the table: what was measured, its target, the figure, and whether it passes."""
    pools = [Pool(name, case.labs, states_max_active=case.states_max_active) for name, case in cases.items()]
    async with contextlib.AsyncExitStack() as stack:
        for pool in pools:
            await pool.start()
            stack.push_async_callback(pool.stop)
        # In threads, since the engines have to answer a gateway that is starting or stopping.
        processes, hcl = contextlib.ExitStack(), "".join(pool.hcl for pool in pools)
        stack.push_async_callback(asyncio.to_thread, processes.close)
        folder = Path(processes.enter_context(tempfile.TemporaryDirectory()))
        gateways = await asyncio.to_thread(start_gateways, processes, folder, replicas, hcl)
        keys, urls = await asyncio.to_thread(make_keys, gateways[0], pools), [each.url for each in gateways]
        session = await stack.enter_async_context(
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        )
        async with asyncio.TaskGroup() as group:
            clients = [
                group.create_task(pool.keep_calling(session, urls, lab, keys[lab], f"{place} {number}"))
                for pool in pools
                for place, lab in enumerate(pool.labs)
                for number in range(lab.clients)
            ]
            since = time.monotonic() + WARM_UP_SECONDS
            await asyncio.sleep(WARM_UP_SECONDS)
            stall = await longest_stall(until=since + seconds)
            until = time.monotonic()
            for client in clients:
                client.cancel()
        rows = [
            row for pool in pools for check in cases[pool.name].checks for row in check(pool, since, until)
        ]
    print(
        f"With {replicas} serving, the benchmark itself stalled for {stall:.2f} s at most.", file=sys.stderr
    )
    failed = [f"{count} {what} in {pool.name}" for pool in pools for what, count in pool.failures.items()]
    whole = sum(call.is_whole for pool in pools for call in pool.calls)
    return [
        *rows,
        ("Answers that are whole, with one ID", "all", ", ".join(failed) or f"{whole:,}", not failed),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--replicas", type=int, choices=LAYOUTS.values(), help="run only this layout")
    parser.add_argument("--seconds", type=float, default=90, help="for which each layout is measured")
    options = parser.parse_args()
    allow_many_sockets()
    # The engines keep every request, and a collection of them all would count as a wait.
    gc.disable()
    cases = {name: CASES[name] for name in options.only}
    results = {
        layout: uvloop.run(measure(cases, replicas, options.seconds))
        for layout, replicas in LAYOUTS.items()
        if options.replicas in (None, replicas)
    }
    print(f"| | Target | {' | '.join(map(str.capitalize, results))} |\n{'|---' * (2 + len(results))}|")
    for rows in zip(*results.values(), strict=True):
        figures = (f"{figure}: {'pass' if passes else 'FAIL'}" for _, _, figure, passes in rows)
        print(f"| {rows[0][0]} | {rows[0][1]} | {' | '.join(figures)} |")
    return all(passes for rows in results.values() for *_, passes in rows)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
