"""Keeps several workers running on one listening socket."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
import tempfile
from asyncio.subprocess import PIPE, Process
from collections.abc import Awaitable, Callable
from pathlib import Path

from django.conf import settings
from django.core.management import CommandError
from prometheus_client import multiprocess

from llmflow.core import config, files
from llmflow.server import accepted_config
from llmflow.server.reload_signal import handle_reloads, postpone_reloads

logger = logging.getLogger(__name__)

WORKER_COMMAND = (sys.executable, "-m", "llmflow", "serve", "--worker")
# The delay before a dead worker is replaced doubles each time, until a worker lives for STABLE_SECONDS.
MIN_RESTART_SECONDS, MAX_RESTART_SECONDS = 0.1, 10
STABLE_SECONDS = 30
READY = b"ready\n"


def supervise(listener: socket.socket, workers: int, ready: Callable[[], object]) -> None:
    """Runs until SIGTERM or SIGINT, and then stops the workers. SIGHUP is passed on to them."""
    # systemd-tmpfiles deletes old files from /tmp, but not from a folder that is locked.
    with tempfile.TemporaryDirectory(prefix="llmflow-workers-") as folder, files.locked(Path(folder)):
        asyncio.run(Supervisor(listener, Path(folder), ready).run(workers))


class Supervisor:
    def __init__(self, listener: socket.socket, folder: Path, ready: Callable[[], object]) -> None:
        """`folder` is for what the workers share: their metrics and their configuration."""
        self._listener, self._folder, self._ready = listener, folder, ready
        self._config_path = folder / "config.pickle"
        self._workers: set[Process] = set()
        self._stopping = asyncio.Event()
        self._reload_count = 0

    async def run(self, count: int) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop)
        handle_reloads(self._reload)
        accepted_config.save(self._config_path)
        workers = await asyncio.gather(*(self._spawn(reloads_before=0) for _ in range(count)))
        started = all(await asyncio.gather(*map(_becomes_ready, workers)))
        if failed := not started and not self._stopping.is_set():
            self._stop()
        elif started:
            self._ready()
        await asyncio.gather(*map(self._keep_running, workers))
        if failed:
            raise CommandError("a worker could not start")

    async def _spawn(self, reloads_before: int) -> Process:
        descriptor = self._listener.fileno()
        environment = {
            accepted_config.VARIABLE: str(self._config_path),
            "PROMETHEUS_MULTIPROC_DIR": str(self._folder),
        }
        worker = await asyncio.create_subprocess_exec(
            *WORKER_COMMAND,
            str(descriptor),
            stdin=PIPE,
            stdout=PIPE,
            pass_fds=[descriptor],
            # Otherwise a Ctrl-C would reach the worker twice: from the terminal, and from this process.
            start_new_session=True,
            cwd=settings.BASE_DIR,
            env=os.environ | environment,
            preexec_fn=postpone_reloads,
        )
        self._workers.add(worker)
        # A signal that came while this worker was missing went only to the other workers.
        if self._stopping.is_set():
            _send_signal(worker, signal.SIGTERM)
        elif self._reload_count != reloads_before:
            _send_signal(worker, signal.SIGHUP)
        return worker

    async def _keep_running(self, worker: Process) -> None:
        """Replaces the worker whenever it dies, until the supervisor stops."""
        loop = asyncio.get_running_loop()
        delay = 0.0
        while True:
            started_at = loop.time()
            status, reloads_before = await worker.wait(), self._reload_count
            self._workers.discard(worker)
            multiprocess.mark_process_dead(worker.pid, str(self._folder))
            if self._stopping.is_set():
                return
            logger.error("worker %d ended with status %d, and is being replaced", worker.pid, status)
            was_stable = loop.time() - started_at > STABLE_SECONDS
            delay = MIN_RESTART_SECONDS if was_stable or not delay else min(2 * delay, MAX_RESTART_SECONDS)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), delay)
                return
            worker = await self._spawn(reloads_before)

    def _reload(self) -> None:
        self._reload_count += 1
        for worker in self._workers:
            _send_signal(worker, signal.SIGHUP)

    def _stop(self) -> None:
        self._stopping.set()
        for worker in self._workers:
            _send_signal(worker, signal.SIGTERM)


async def _becomes_ready(worker: Process) -> bool:
    return worker.stdout is not None and await worker.stdout.readline() == READY


def _send_signal(worker: Process, number: int) -> None:
    if worker.returncode is None:
        worker.send_signal(number)


async def reload_worker(reload: Callable[[], Awaitable[object]]) -> None:
    """Called in a worker. What it accepts is what a replacement for any worker starts with."""
    before = config.current()
    await reload()
    if config.current() is not before:
        accepted_config.save(Path(os.environ[accepted_config.VARIABLE]))


def report_to_supervisor() -> None:
    """Called in a worker once it serves. Its standard input and output are pipes to the supervisor."""
    loop = asyncio.get_running_loop()

    def stop_without_supervisor() -> None:
        loop.remove_reader(sys.stdin.fileno())
        signal.raise_signal(signal.SIGTERM)

    # The supervisor never writes, so the pipe becomes readable only when the supervisor has died.
    loop.add_reader(sys.stdin.fileno(), stop_without_supervisor)
    with contextlib.suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), READY)
