"""A served gateway's CPU for one person's pages and for a change to one budget, at two sizes, on SQLite.

The larger has ten times the people, budgets and records, and each person has as much as in the smaller. It
fails if anything costs over twice as much there. Last, a member asks for 100 pages and reports at a time
beside another team's streams.
"""

import argparse
import asyncio
import contextlib
import statistics
import sys
import tempfile
import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from functools import partial

import httpx

from tests.benchmarks.rig.contenders import Rig
from tests.benchmarks.rig.load import chat_request
from tests.benchmarks.rig.measures import connections
from tests.benchmarks.rig.upstream import TOKENS_PER_SECOND

MAX_RATIO, MAX_GAP_SECONDS = 2, 0.15
RUNS = 5
CHAT = {"model": "chat", "max_tokens": 1, "messages": [{"role": "user", "content": "Say hello."}]}
TOMORROW = datetime.now(UTC).date() + timedelta(days=1)


def spend_by_day(days):
    first, last = (f"{day}T00:00:00%2B05:30" for day in (TOMORROW - timedelta(days=days), TOMORROW))
    return f"/admin/spend?group_by=day,team&from={first}&to={last}"


PAGES = {
    "Overview": "/console/",
    "Requests, a week": "/console/requests?hours=168",
    "Usage by key and day": "/console/usage?group=key&then=day",
    "Usage by team": "/console/usage",
    "Usage by person, as CSV": "/console/usage.csv?group=user",
    "Budgets": "/console/budgets",
    "Keys": "/console/keys",
    "A key": "/console/keys/key-2",
    "Teams": "/console/teams",
    "A team": "/console/teams/team-0",
    "People": "/console/people",
    "A person": "/console/people/person-1",
    "Fair share": "/console/fair-share",
    "Playground": "/console/playground",
    "Spend by day, a year at +05:30": spend_by_day(365),
}


@contextlib.contextmanager
def sign_in_as(gateway, person):
    token = gateway.admin("POST", f"/admin/users/{person}/tokens", {}).json()["token"]
    with httpx.Client(base_url=gateway.url, trust_env=False, timeout=120) as browser:
        assert browser.post("/console/sign-in", data={"secret": token}).status_code == 303
        yield browser


def open_page(browser, path):
    browser.get(path).raise_for_status()


def change_budget(gateway, browser):
    """Shuts a person's budget and opens it again. Their calls show that the gateway has taken each in."""
    for max_cost, is_served in ((0.000001, False), (1000, True)):
        terms = {"kind": "user", "name": "team-0/person-1", "period": "month", "max_cost": max_cost}
        gateway.admin("PUT", "/admin/budgets", terms)
        reply = browser.post("/v1/chat/completions", json=CHAT, headers={"authorization": "Bearer llmf-2"})
        assert reply.is_success == is_served, reply.text


def cpu_ms(gateway, work):
    """This is Linux's CPU clock of another process: psutil's counts in ticks of 10 ms."""
    before = time.clock_gettime(clock := ~gateway.pid << 3 | 2)
    work()
    return (time.clock_gettime(clock) - before) * 1000


@contextlib.contextmanager
def work_on(gateway):
    with sign_in_as(gateway, "person-1") as member, sign_in_as(gateway, "person-0") as lead:
        work = {f"Member: {name}": partial(open_page, member, path) for name, path in PAGES.items()}
        work |= {f"Team's admin: {name}": partial(open_page, lead, path) for name, path in PAGES.items()}
        work["Two changes to a budget, and a call after each"] = partial(change_budget, gateway, member)
        yield {name: partial(cpu_ms, gateway, each) for name, each in work.items()}


def costs(gateways):
    """Medians, without a first run. The two take turns, since the machine's own speed drifts."""
    with work_on(gateways[0]) as small, work_on(gateways[1]) as large:
        for name in small:
            runs = [(small[name](), large[name]()) for _ in range(1 + RUNS)]
            yield name, *map(statistics.median, zip(*runs[1:], strict=True))


async def gap_beside_a_flood(gateway, seconds=8):
    """The longest gap in eight streams, and how the member's requests were answered."""
    paths, statuses = [spend_by_day(3650), *PAGES.values()], Counter()
    token = gateway.admin("POST", "/admin/users/person-1/tokens", {}).json()["token"]
    tokens, ends_at = seconds * TOKENS_PER_SECOND, time.monotonic() + seconds

    async def keep_asking(member, path):
        while time.monotonic() < ends_at:
            statuses[status := (await member.get(path)).status_code] += 1
            await asyncio.sleep(status == 429)

    options = {"trust_env": False, "timeout": 60, "limits": httpx.Limits(max_connections=None)}
    async with httpx.AsyncClient(base_url=gateway.url, **options) as member:
        await member.post("/console/sign-in", data={"secret": token})

        async def flood():
            await asyncio.gather(*(keep_asking(member, paths[n % len(paths)]) for n in range(100)))

        async def stream():
            request = chat_request("llmf-100", tokens=tokens, stream=True)
            async with connections(gateway, 8) as clients:
                return await asyncio.gather(*(client.call(request, tokens) for client in clients))

        # On a loop of their own, or the flood's client would delay the reading of the streams.
        answers, _ = await asyncio.gather(asyncio.to_thread(asyncio.run, stream()), flood())
    return max(answer.longest_gap for answer in answers), dict(statuses)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--people", type=int, default=20_000, help="in the larger installation")
    parser.add_argument("--folder", help="keep the databases here, and use them again the same day")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Rig(options.folder or scratch) as rig:
        sizes = (options.people // 10, options.people)
        gateways = [rig.populated_llmflow(people) for people in sizes]
        rows = list(costs(gateways))
        print(f"{'CPU ms, by number of people':48}{sizes[0]:>8,}{sizes[1]:>8,}   ratio")
        for name, small, large in rows:
            print(f"{name:48}{small:8.1f}{large:8.1f}{large / small:8.2f}", flush=True)
        gap, statuses = asyncio.run(gap_beside_a_flood(gateways[1]))
    print(f"Longest gap in a stream beside the flood: {gap * 1000:.0f} ms. Its answers: {statuses}")
    sys.exit(gap > MAX_GAP_SECONDS or any(large > MAX_RATIO * small for _, small, large in rows))


if __name__ == "__main__":
    main()
