"""A quiet tenant's streams beside each hostile client in turn, and beside all of them together.

The gateway has default settings and 2 GiB of address space. Every client is at the same address.
The hostile ones run on one core at a lower priority, as they would not share the gateway's cores.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from subprocess import PIPE

import aiohttp
import httpx
import psutil

from llmflow.server.open_files import allow_many_sockets
from tests.benchmarks.rig.hostile_clients import CHAT, PAGES
from tests.support.configuration import model, pool, write_config
from tests.support.processes import answers, free_port, running, wait_until
from tests.support.serve import MANAGE, manage, serving

# How many clients of each kind there are, before the flood is multiplied.
CLIENTS = {
    "refused_uploads": 4,
    "abandoned_uploads": 4,
    "paused_uploads": 33,
    "huge_uploads": 30,
    "unread_answers": 8,
    "refusals": 16,
    "revoked_keys": 16,
    "costly_pages": 10,
    "deep_json": 4,
}
QUIET_STREAMS, TOKENS, PROMPT_BYTES = 4, 20, 100_000
ADDRESS_SPACE, MIB = 2 << 30, 1 << 20
# The last two are from the formula in docs/explanation/overload.md.
MAX_GAP_SECONDS, MAX_KEPT_PART, MAX_MEMORY = 0.15, 0.1, 1024 * MIB
SETTLING_SECONDS = 35
LOW_PRIORITY = ["nice", "-n", "15", "taskset", "-c", str(max(os.sched_getaffinity(0)))]
HOSTILE = [*LOW_PRIORITY, sys.executable, "-m", "tests.benchmarks.rig.hostile_clients"]


@contextlib.contextmanager
def gateway_in(folder):
    """With 10,000 keys and a month of their usage. Each tenant's model has an engine of its own."""
    with contextlib.ExitStack() as stack:
        parts = [pool(capacity=512)]
        engines = {
            "chat": [sys.executable, "-m", "tests.benchmarks.rig.upstream"],
            "noisy": [*HOSTILE, "engine"],
        }
        for name, command in engines.items():
            url, log = f"http://127.0.0.1:{(port := free_port())}", folder / f"{name}.log"
            wait_until(lambda url=url: answers(url), stack.enter_context(running([*command, port], log)), log)
            parts.append(model(url, name=name, upstream="max_active = 256"))
        environment = os.environ | {"LLMFLOW_CONFIG": str(write_config(folder, *parts))}
        subprocess.run([sys.executable, "-m", "tests.benchmarks.rig.seed"], check=True, env=environment)
        # Otherwise the seed would be written out during a flood, and the spool's syncs would wait for that.
        os.sync()
        yield stack.enter_context(
            serving(folder, *parts, command=["prlimit", f"--as={ADDRESS_SPACE}", *MANAGE])
        )


def hostile_credentials(served):
    """Their person is a member of 50 teams, and so may see the usage of 1,000 keys."""
    served.admin("POST", "users", {"name": "member"}).raise_for_status()
    for team in ["nlp", *(f"team-{number}" for number in range(49))]:
        served.admin("PUT", "users/member/roles", {"role": "member", "team": team}).raise_for_status()
    revoked = served.admin("POST", "keys", {"team": "nlp"}).json()
    served.admin("DELETE", f"keys/{revoked['id']}").raise_for_status()
    link = manage("login-link", "member", "-c", served.config_path).stdout.strip().rpartition("/")[2]
    signed_in = httpx.post(
        f"{served.url}/console/link/{link}", headers={"origin": served.url}, trust_env=False
    )
    return {
        "port": served.port,
        "key": served.new_key(),
        "one_a_minute": served.new_key(rpm=1),
        "revoked": revoked["key"],
        "token": served.admin("POST", "users/member/tokens", {}).json()["token"],
        "cookie": signed_in.headers["set-cookie"].partition(";")[0],
    }


class QuietTenant:
    """Each stream is on a new connection."""

    def __init__(self, url, keys):
        self._url, self._keys = url, keys
        self.streams, self.errors = 0, []
        # The longest waits: for the first event, for a token, and for the last event, which needs the disk.
        self.longest = {"start": 0.0, "token": 0.0, "end": 0.0}

    async def stream_until(self, ended):
        connector = aiohttp.TCPConnector(force_close=True)
        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(30)) as session:

            async def client():
                for size in itertools.cycle([100, PROMPT_BYTES]):
                    if ended.done():
                        return
                    try:
                        await self._stream(session, size)
                    except (aiohttp.ClientError, TimeoutError) as error:
                        self.errors.append(repr(error))

            await asyncio.gather(*(client() for _ in range(QUIET_STREAMS)))

    async def _stream(self, session, size):
        messages = [{"role": "user", "content": "a" * size}]
        body = {"model": "chat", "stream": True, "max_tokens": TOKENS, "messages": messages}
        # After two streams, it changes to a key that the gateway has to look up under the flood.
        headers = {"x-api-key": self._keys[self.streams >= 2 * QUIET_STREAMS]}
        last, received = time.monotonic(), b""
        async with session.post(self._url + CHAT, json=body, headers=headers) as response:
            async for piece in response.content.iter_any():
                waited, last = time.monotonic() - last, time.monotonic()
                what = "start" if not received else "token" if b'token"' in piece else "end"
                self.longest[what] = max(self.longest[what], waited)
                received += piece
        self.streams += 1
        if received.count(b'token"') != TOKENS or not received.endswith(b"[DONE]\n\n"):
            self.errors.append(received[-200:])


async def beside(served, plan):
    """Each kind of client has a process of its own. They all begin at once, in the middle of the streams."""
    quiet, hostile = QuietTenant(served.url, [served.new_key("chem") for _ in range(2)]), []
    for kind, count in plan["clients"].items():
        command = [*HOSTILE, "clients", json.dumps(plan | {"kind": kind, "count": count})]
        hostile.append(await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE))
    for process in hostile:
        await process.stdout.readline()

    async def flood():
        await asyncio.sleep(0.3)
        outputs = await asyncio.gather(*(process.communicate(b"begin\n") for process in hostile))
        return sum((Counter(json.loads(output)) for output, _ in outputs), Counter())

    await quiet.stream_until(statuses := asyncio.create_task(flood()))
    return quiet, dict(await statuses)


class Memory:
    def __init__(self, pid):
        self._process, self._folder = psutil.Process(pid), Path(f"/proc/{pid}")

    def now(self):
        return self._process.memory_info().rss

    def take_peak(self):
        """The kernel's own high-water mark, which this resets."""
        status = dict(line.split(":", 1) for line in (self._folder / "status").read_text().splitlines())
        (self._folder / "clear_refs").write_text("5")
        return int(status["VmHWM"].split()[0]) * 1024

    def settled(self, goal):
        deadline = time.monotonic() + SETTLING_SECONDS
        while self.now() > goal and time.monotonic() < deadline:
            time.sleep(0.2)
        return self.now()


def warm_up(served, plan):
    """Idle is measured once each page has been loaded, since its code and templates then stay."""
    headers = {"authorization": f"Bearer {plan['token']}", "cookie": plan["cookie"]}
    for page in PAGES:
        httpx.get(served.url + page, headers=headers, trust_env=False, timeout=60).raise_for_status()
    asyncio.run(beside(served, plan | {"clients": {"refusals": 1}, "seconds": 3}))


def misses_at(flood, names, seconds):
    """Prints a row for each kind of client, all on one new gateway."""
    with tempfile.TemporaryDirectory() as folder, gateway_in(Path(folder)) as served:
        plan, memory = hostile_credentials(served) | {"seconds": seconds}, Memory(served.process.pid)
        warm_up(served, plan)
        print(f"\n{flood} times the flood. Idle: {(idle := memory.now()) / MIB:.0f} MiB")
        print(
            "| Beside | Clients | Streams | Errors | Start ms | Token ms | End ms | Peak MiB | Then | Got |"
        )
        for name in names:
            clients = {kind: count * flood for kind, count in CLIENTS.items() if name in (kind, "all")}
            # A key that has wasted its allowance in one row would be refused on its headers in the next.
            plan |= {"key": served.new_key(), "one_a_minute": served.new_key(rpm=1)}
            memory.take_peak()
            quiet, statuses = asyncio.run(beside(served, plan | {"clients": clients}))
            peak, kept = memory.take_peak(), memory.settled(most_kept := idle * (1 + MAX_KEPT_PART))
            counts = (sum(clients.values()), quiet.streams, len(quiet.errors))
            figures = (*(seconds * 1000 for seconds in quiet.longest.values()), peak / MIB, kept / MIB)
            print("", name, *counts, *map(round, figures), statuses, *quiet.errors[:1], sep=" | ", flush=True)
            gap = max(quiet.longest["token"], quiet.longest["end"])
            if quiet.errors or gap > MAX_GAP_SECONDS or peak > MAX_MEMORY or kept > most_kept:
                yield f"{name} x{flood}"
        if "Traceback" in (log := served.log.read_text()):
            yield f"the log:\n{log[log.index('Traceback') :][:3000]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*CLIENTS, "all"], default=[*CLIENTS, "all"])
    parser.add_argument("--floods", nargs="+", type=int, default=[1, 10])
    parser.add_argument("--seconds", type=float, default=6)
    options = parser.parse_args()
    allow_many_sockets()
    if misses := [
        miss for flood in options.floods for miss in misses_at(flood, options.only, options.seconds)
    ]:
        sys.exit(f"llmflow missed its target beside {', '.join(misses)}")


if __name__ == "__main__":
    main()
