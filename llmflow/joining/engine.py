"""The engine: whether it answers and, if the command started it, its process."""

import asyncio
import contextlib
import ctypes
import os
import signal

import httpx

from llmflow.joining.errors import JoinError
from llmflow.joining.options import Options

CHECK_SECONDS = 2
# Less than Slurm's usual 30 s from SIGTERM to SIGKILL.
STOP_SECONDS = 20
_PR_SET_PDEATHSIG = 1


class Engine:
    def __init__(self, client: httpx.AsyncClient, options: Options) -> None:
        self._client, self._options = client, options
        self.health_url = options.url + options.health_path
        self.process: asyncio.subprocess.Process | None = None
        # What the last check found, for people.
        self.finding = ""
        self.is_listening = False

    @property
    def has_exited(self) -> bool:
        return self.process is not None and self.process.returncode is not None

    async def is_ready(self) -> bool:
        try:
            async with self._client.stream("GET", self.health_url, timeout=CHECK_SECONDS) as response:
                self.is_listening, self.finding = True, f"it answers {response.status_code}"
                return response.is_success
        except httpx.TransportError as error:
            self.is_listening = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            self.finding = str(error) or "no answer"
            return False

    async def require_free_address(self) -> None:
        """On a shared node, someone else's program on that port would be sent every tenant's prompts."""
        await self.is_ready()
        if self.is_listening:
            raise JoinError(f"something already listens at {self._options.url}; choose another port")

    async def start(self) -> None:
        """In a group of its own, so that a signal to ours leaves it running until it has been drained."""
        command = self._options.command
        try:
            self.process = await asyncio.create_subprocess_exec(
                *command, stdin=asyncio.subprocess.DEVNULL, process_group=0, preexec_fn=_end_with_parent
            )
        except OSError as error:
            raise JoinError(f"cannot run {command[0]}: {error.strerror}") from None

    async def stop(self) -> int:
        """Returns its exit status as a shell would give it, or 0 if it was not started here."""
        if not (process := self.process):
            return 0
        for number in (signal.SIGTERM, signal.SIGKILL):
            # The whole group, since workers that outlived the engine would keep its GPUs.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), STOP_SECONDS)
        status = -signal.SIGKILL if process.returncode is None else process.returncode
        return status if status >= 0 else 128 - status


def _end_with_parent() -> None:
    """Linux then stops the engine if this command is killed."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
