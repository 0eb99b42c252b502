"""A program that turns the audio file on its standard input into samples on its standard output.

FFmpeg reads whatever a client sends, so it runs in a process that holds no secret and has tight limits.
It imports nothing of ours, which would slow every start. Its argument is the most seconds to accept.
"""

import io
import os
import resource
import sys
from collections.abc import Iterator
from itertools import chain, groupby
from typing import Any

# What speech models hear: one channel of 16 bits at this rate.
SAMPLES_PER_SECOND = 16_000
SAMPLE_BYTES = 2
BYTES_PER_SECOND = SAMPLES_PER_SECOND * SAMPLE_BYTES
# Exit statuses.
NOT_AUDIO, TOO_LONG = 3, 4

PIPE_BYTES = 1 << 16
MAX_CPU_SECONDS = 30
# Beyond the file itself.
MAX_MEMORY_BYTES = 256 << 20
# FFmpeg's names. It has hundreds more, among them playlists that name other files.
CONTAINERS = "wav,mp3,flac,ogg,mov,matroska,aac,aiff,mpeg"


def main(max_seconds: float) -> int:
    # Here, so that the gateway can read the constants above without loading FFmpeg.
    import av

    # PyAV would import these when it first needs them, which is too late.
    import av.subtitles.codeccontext
    import av.subtitles.stream

    content = sys.stdin.buffer.read()
    _confine(MAX_MEMORY_BYTES + len(content))
    file, written = io.BytesIO(content), 0
    try:
        with (
            open(sys.stdout.fileno(), "wb", PIPE_BYTES, closefd=False) as output,
            av.open(file, "r", options={"format_whitelist": CONTAINERS}, metadata_errors="ignore") as opened,
        ):
            for piece in _resampled(av, _frames(av, opened)):
                written += output.write(piece)
                if written > max_seconds * BYTES_PER_SECOND:
                    return TOO_LONG
    except (av.FFmpegError, ValueError, MemoryError):
        return NOT_AUDIO
    return 0 if written else NOT_AUDIO


def _confine(memory_bytes: int) -> None:
    os.nice(10)
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    for limit in (resource.RLIMIT_CORE, resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE):
        resource.setrlimit(limit, (0, 0))


def _frames(av: Any, opened: Any) -> Iterator[Any]:
    """Of the first track of sound. Like a player, this passes over a packet that is damaged."""
    for track in opened.streams.audio[:1]:
        for packet in opened.demux(track):
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                continue


def _resampled(av: Any, frames: Iterator[Any]) -> Iterator[memoryview]:
    """Files that were joined may change their rate or their channels midway."""
    for _, alike in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        # By default it starts a thread for each core, whose stacks would use up the limit on memory.
        resampler = av.AudioResampler("s16", "mono", SAMPLES_PER_SECOND, threads=1)
        for frame in chain(alike, [None]):
            for resampled in resampler.resample(frame):
                yield memoryview(resampled.planes[0])[: resampled.samples * SAMPLE_BYTES]


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1])))
