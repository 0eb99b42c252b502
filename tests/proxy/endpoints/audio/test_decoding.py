"""The length of audio is measured, whatever its file says."""

import pytest

from proxy.endpoints.audio.decoder import BYTES_PER_SECOND
from proxy.endpoints.audio.decoding import decode_audio
from proxy.errors import ApiError
from tests.proxy.endpoints.audio.sounds import converted, wav


def mp3(seconds, rate=48_000):
    return converted(wav(seconds), "mp3", "libmp3lame", rate)


FILES = {
    "a browser's WebM": lambda: converted(wav(2), "webm", "libopus"),
    "a phone's M4A, with its index at the end": lambda: converted(wav(2), "ipod", "aac"),
    "a WAV that was streamed, so has no length": lambda: wav(2, 8000, claims=0xFFFFFFFF),
    "a WAV that claims an hour": lambda: wav(2, claims=3600 * BYTES_PER_SECOND),
    "two MP3s joined, whose header tells of the first": lambda: mp3(0.5) + mp3(1.5, 22_050),
}
RARER = {
    "FLAC": ("flac", "flac"),
    "Ogg": ("ogg", "libopus"),
    "AAC": ("adts", "aac"),
    "AIFF": ("aiff", "pcm_s16be"),
    "MPEG": ("mpeg", "mp2"),
}


@pytest.mark.parametrize(
    "make",
    [
        *(pytest.param(make, id=name) for name, make in FILES.items()),
        *(
            pytest.param(lambda how=how: converted(wav(2), *how), id=name, marks=pytest.mark.long)
            for name, how in RARER.items()
        ),
    ],
)
async def test_each_kind_of_file_gives_its_real_length(make):
    assert len(await decode_audio(make(), 10, whose="ann")) / BYTES_PER_SECOND == pytest.approx(2, abs=0.15)


async def test_a_playlist_cannot_have_another_file_read(tmp_path):
    (tmp_path / "other.wav").write_bytes(wav(1))
    with pytest.raises(ApiError, match="invalid_audio"):
        await decode_audio(f"ffconcat version 1.0\nfile {tmp_path}/other.wav\n".encode(), 10, whose="ann")
