"""Several workers on one port."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import tempfile

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from llmflow.core import files
from llmflow.server import supervisor as supervising
from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.gateway import CHAT
from tests.support.redis import redis_server  # noqa: F401

pytestmark = pytest.mark.long


@pytest.fixture
def served(serve, engine, postgres, redis_server, tmp_path):  # noqa: F811
    (tmp_path / "dsn").write_text(postgres.new_database())
    store = 'store {\nkind = "postgres"\ndsn_file = "dsn"\n}'
    return serve("workers = 2", store, redis_server.hcl, pool(), model(engine.url))


async def through(worker, served, method, path, **options):
    """Stops the other workers for a moment, so that this one has to take the connection."""
    others = [other for other in psutil.Process(served.process.pid).children() if other != worker]
    for other in others:
        other.suspend()
    try:
        async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
            return await client.request(method, served.url + path, **options)
    finally:
        for other in others:
            other.resume()


async def total(name, worker, served):
    families = text_string_to_metric_families((await through(worker, served, "GET", "/metrics")).text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


async def test_workers_share_their_metrics_a_reload_and_the_supervisors_fate(served, engine):
    supervisor = psutil.Process(served.process.pid)
    first, second = workers = supervisor.children()
    headers = {"authorization": f"Bearer {served.new_key()}"}
    for worker in (first, second, second):
        assert (
            await through(worker, served, "POST", "/v1/chat/completions", json=CHAT, headers=headers)
        ).is_success

    async def both_report(name, value):
        return [await total(name, worker, served) for worker in workers] == [value, value]

    # A worker counts a request just after answering it, and may have been suspended in between.
    await eventually(lambda: both_report("llmflow_requests_total", 3))
    assert await both_report("llmflow_reserved", 4)

    served.config_path.write_text(served.config_path.read_text() + model(engine.url, name="added"))
    served.process.send_signal(signal.SIGHUP)
    await eventually(lambda: served.log.read_text().count("reloaded") == 2)
    for worker in workers:
        assert (await through(worker, served, "GET", "/v1/models/added", headers=headers)).is_success

    second.kill()
    await eventually(lambda: "is being replaced" in served.log.read_text())

    # The replacement is held up before it can have a handler for the signal.
    await eventually(lambda: len(supervisor.children()) == 2)
    (third,) = set(supervisor.children()) - {first}
    await eventually(lambda: "--worker" in third.cmdline())
    third.suspend()
    served.process.send_signal(signal.SIGHUP)
    await eventually(lambda: served.log.read_text().count("reloaded") == 3)
    third.resume()
    await eventually(lambda: served.log.read_text().count("reloaded") == 4)
    assert await total("llmflow_requests_total", first, served) == 3

    served.process.kill()
    await eventually(lambda: "stopping" in served.log.read_text())
    await eventually(lambda: not first.is_running() or first.status() == psutil.STATUS_ZOMBIE)


async def test_a_replacement_starts_with_what_was_last_accepted_and_not_with_the_file(served, engine):
    supervisor, headers = psutil.Process(served.process.pid), {"authorization": f"Bearer {served.new_key()}"}
    for name, logged in [("accepted", "reloaded /"), ("refused", "unknown pool")]:
        in_pool = "main" if name == "accepted" else "absent"
        served.config_path.write_text(
            served.config_path.read_text() + model(engine.url, name=name, pool=in_pool)
        )
        served.process.send_signal(signal.SIGHUP)
        await eventually(lambda logged=logged: served.log.read_text().count(logged) == 2)
    for worker in supervisor.children():
        worker.kill()
    async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
        listed = (await client.get(f"{served.url}/v1/models", headers=headers)).json()["data"]
    assert {entry["id"] for entry in listed} == {"chat", "accepted"}


# Stands in for `serve --worker`. It sets its handler only once it has been let through the gate.
SLOW_WORKER = """
import asyncio, pathlib, sys
from llmflow.server.reload_signal import handle_reloads

async def main(folder):
    while not (folder / "gate").exists():
        await asyncio.sleep(0.01)
    handle_reloads((folder / "reloaded").touch)
    print("ready", flush=True)
    await asyncio.to_thread(sys.stdin.read)

asyncio.run(main(pathlib.Path(sys.argv[1])))
"""


@pytest.fixture
def run():
    """On asyncio's own loop, like the supervisor. uvloop, which other tests install, unblocks signals."""
    installed = asyncio.get_event_loop_policy()
    asyncio.set_event_loop_policy(None)
    yield asyncio.run
    asyncio.set_event_loop_policy(installed)


@contextlib.asynccontextmanager
async def signalled_mid_spawn(number, monkeypatch, tmp_path):
    """Signals a supervisor that has started a worker's process, and does not know of it yet."""
    spawn, stalled, resumed = asyncio.create_subprocess_exec, asyncio.Event(), asyncio.Event()
    workers = []

    async def spawn_and_stall(*command, **options):
        workers.append(await spawn(*command, **options))
        stalled.set()
        await resumed.wait()
        return workers[-1]

    monkeypatch.setattr(asyncio, "create_subprocess_exec", spawn_and_stall)
    monkeypatch.setattr(supervising, "WORKER_COMMAND", (sys.executable, "-c", SLOW_WORKER, str(tmp_path)))
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGUSR2, resumed.set)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = asyncio.create_task(supervising.Supervisor(listener, tmp_path, lambda: None).run(1))
        await stalled.wait()
        os.kill(os.getpid(), number)
        # The loop handles signals in order, so the supervisor has handled the first by then.
        os.kill(os.getpid(), signal.SIGUSR2)
        await resumed.wait()
        try:
            yield running
        finally:
            running.cancel()
            for worker in workers:
                if worker.returncode is None:
                    worker.kill()
                await worker.wait()


def test_a_sighup_during_a_workers_spawn_reloads_that_worker_once_it_is_ready(run, monkeypatch, tmp_path):
    async def check():
        async with signalled_mid_spawn(signal.SIGHUP, monkeypatch, tmp_path):
            (tmp_path / "gate").touch()
            await eventually((tmp_path / "reloaded").exists)

    run(check())


def test_a_sigterm_during_a_workers_spawn_stops_that_worker_too(run, monkeypatch, tmp_path):
    async def check():
        async with signalled_mid_spawn(signal.SIGTERM, monkeypatch, tmp_path) as running:
            await eventually(running.done)
            assert running.exception() is None

    run(check())


def test_what_the_workers_share_is_locked_against_the_cleaning_of_tmp(run, monkeypatch, tmp_path):
    locked = []

    async def look(supervisor, count):
        locked.extend(map(files.is_locked, tmp_path.iterdir()))

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(supervising.Supervisor, "run", look)
    supervising.supervise(None, 1, None)
    assert locked == [True]
