"""Decodes an upload before it is admitted, since a file's own word for its length may be missing or false.

The engine gets these samples and not the file, so it hears exactly what is held, queued and billed.
"""

import asyncio
import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import IO, cast
from weakref import WeakValueDictionary

from proxy.endpoints.audio import decoder
from proxy.errors import ApiError, unavailable

AT_ONCE = 2
# For a turn and the decoding together.
MAX_WAIT_SECONDS = 60
# Whisper makes nothing of less.
MIN_SECONDS = 0.1

# What Python needs to find its packages. The rest of the environment may hold secrets.
_PASSED_ON = ("PYTHONPATH", "PYTHONHOME", "HOME", "LD_LIBRARY_PATH")

_threads = ThreadPoolExecutor(AT_ONCE, thread_name_prefix="audio")
_turns: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()


async def decode_audio(
    file: bytes,
    max_seconds: float,
    *,
    whose: Hashable,
    on_end: Callable[[float], None] = lambda seconds: None,
) -> bytes:
    """People take turns, so a flood of uploads delays someone else's by one.

    However it ends, `on_end` is told for how long it had a decoder.
    """
    run = _Run(file, max_seconds)
    try:
        async with asyncio.timeout(MAX_WAIT_SECONDS), _turns.setdefault(whose, asyncio.Lock()):
            status, samples = await asyncio.get_running_loop().run_in_executor(_threads, run.finish)
    except TimeoutError:
        raise unavailable("overloaded", "Too many uploads are waiting to be decoded.") from None
    finally:
        run.stop()
        on_end(run.seconds)
    if status == decoder.TOO_LONG:
        message = f"The audio is limited to {max_seconds:g} s. Split it up."
        raise ApiError(400, "audio_too_long", message, param="file")
    # A signal ends it if the file crashes it, or takes too long.
    if status == decoder.NOT_AUDIO or status < 0:
        message = "The file is not audio, or is damaged. Send WAV, MP3, FLAC, Ogg, M4A, MP4, MPEG or WebM."
        raise ApiError(400, "invalid_audio", message, param="file")
    if status:
        raise RuntimeError(f"{decoder.__file__} exited with {status}; check that the package av is installed")
    if len(samples) < MIN_SECONDS * decoder.BYTES_PER_SECOND:
        raise ApiError(400, "invalid_audio", f"The audio is shorter than {MIN_SECONDS} s.", param="file")
    return samples


class _Run:
    """On a thread, since the event loop would copy the whole process to start another."""

    def __init__(self, file: bytes, max_seconds: float) -> None:
        self._file, self._max_seconds = file, max_seconds
        self._process: subprocess.Popen[bytes] | None = None
        self._began_at: float | None = None

    @property
    def seconds(self) -> float:
        return 0 if self._began_at is None else time.monotonic() - self._began_at

    def finish(self) -> tuple[int, bytes]:
        self._began_at = time.monotonic()
        command = [sys.executable, "-P", decoder.__file__, str(self._max_seconds)]
        environment = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=nowhere, env=environment) as process:
            self._process = process
            # It reads all before it writes, and `communicate` would take the interpreter for every 4 kB.
            with contextlib.suppress(BrokenPipeError), cast(IO[bytes], process.stdin) as its_input:
                its_input.write(self._file)
            samples = cast(IO[bytes], process.stdout).read()
        return process.returncode, samples

    def stop(self) -> None:
        """Also frees the file, since a run that was given up may stay in the threads' queue."""
        self._file = b""
        if self._process:
            self._process.kill()
