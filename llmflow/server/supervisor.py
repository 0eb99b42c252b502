"""Keeps several workers running on one listening socket."""

import asyncio
import logging
import os
import signal
import socket
import sys
import tempfile
from pathlib import Path

from django.conf import settings
from django.core.management import CommandError
from prometheus_client import multiprocess

from llmflow.core import config
from llmflow.core.config.values import Address

logger = logging.getLogger(__name__)

# A worker that keeps dying is started again ever more slowly, up to the longer delay.
RESTART_SECONDS = (0.1, 10)
STABLE_SECONDS = 30
READY = b"ready\n"


def supervise(listener: socket.socket, workers: int) -> None:
    """Runs until SIGTERM or SIGINT, which it passes on, as it does SIGHUP."""
    with tempfile.TemporaryDirectory(prefix="llmflow-metrics-") as metrics_dir:
        asyncio.run(_Supervisor(listener, Path(metrics_dir)).run(workers))


class _Supervisor:
    def __init__(self, listener: socket.socket, metrics_dir: Path) -> None:
        self._listener, self._metrics_dir = listener, metrics_dir
        self._workers: set[asyncio.subprocess.Process] = set()
        self._stopping = asyncio.Event()
        # Workers that are not ready yet, and whether a reload has been asked for meanwhile.
        self._starting: dict[asyncio.subprocess.Process, bool] = {}

    async def run(self, count: int) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stop)
        loop.add_signal_handler(signal.SIGHUP, self._reload)
        workers = await asyncio.gather(*(self._spawn() for _ in range(count)))
        started = all(await asyncio.gather(*map(self._is_ready, workers)))
        if failed := not started and not self._stopping.is_set():
            self._stop()
        elif started:
            logger.info("listening on http://%s", Address(*self._listener.getsockname()[:2]))
        await asyncio.gather(*map(self._keep, workers))
        if failed:
            raise CommandError("a worker could not start")

    async def _spawn(self) -> asyncio.subprocess.Process:
        descriptor = self._listener.fileno()
        environment = {
            "LLMFLOW_CONFIG": str(config.config_path().absolute()),
            "PROMETHEUS_MULTIPROC_DIR": str(self._metrics_dir),
        }
        # A session of its own keeps a Ctrl-C from reaching it twice. It says when it is ready on its
        # standard output, and stops when its standard input closes, which is when this process dies.
        worker = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "llmflow", "serve", "--worker", str(descriptor)),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            pass_fds=[descriptor],
            start_new_session=True,
            cwd=settings.BASE_DIR,
            env=os.environ | environment,
            # Until it has a handler for SIGHUP, the signal would kill it.
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN),
        )
        self._workers.add(worker)
        self._starting[worker] = False
        if self._stopping.is_set():
            worker.terminate()
        return worker

    async def _is_ready(self, worker: asyncio.subprocess.Process) -> bool:
        is_ready = worker.stdout is not None and await worker.stdout.readline() == READY
        # It may have read the old file, and then ignored the signal.
        if self._starting.pop(worker) and is_ready and worker.returncode is None:
            worker.send_signal(signal.SIGHUP)
        return is_ready

    async def _keep(self, worker: asyncio.subprocess.Process) -> None:
        loop, (shortest, longest) = asyncio.get_running_loop(), RESTART_SECONDS
        delay = 0.0
        while True:
            started_at = loop.time()
            if worker in self._starting:
                await self._is_ready(worker)
            status = await worker.wait()
            self._workers.discard(worker)
            multiprocess.mark_process_dead(worker.pid, str(self._metrics_dir))
            if self._stopping.is_set():
                return
            logger.error("worker %d ended with status %d, and is being replaced", worker.pid, status)
            delay = (
                shortest if loop.time() - started_at > STABLE_SECONDS else min(2 * delay or shortest, longest)
            )
            if await self._stops_within(delay):
                return
            worker = await self._spawn()

    async def _stops_within(self, seconds: float) -> bool:
        try:
            return await asyncio.wait_for(self._stopping.wait(), seconds)
        except TimeoutError:
            return False

    def _reload(self) -> None:
        self._starting = dict.fromkeys(self._starting, True)
        self._signal_all(signal.SIGHUP)

    def _stop(self) -> None:
        self._stopping.set()
        self._signal_all(signal.SIGTERM)

    def _signal_all(self, number: int) -> None:
        for worker in self._workers:
            if worker.returncode is None:
                worker.send_signal(number)


def report_to_supervisor() -> None:
    """For a worker that has begun to serve: says so, and from then on stops if the supervisor dies."""
    loop = asyncio.get_running_loop()

    def orphaned() -> None:
        loop.remove_reader(sys.stdin.fileno())
        signal.raise_signal(signal.SIGTERM)

    loop.add_reader(sys.stdin.fileno(), orphaned)
    os.write(sys.stdout.fileno(), READY)
