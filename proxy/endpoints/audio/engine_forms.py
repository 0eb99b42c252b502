"""The form that each engine is sent. It holds only fields that the gateway has checked, and plain WAV."""

import hashlib
import struct
from collections.abc import Iterator
from typing import Any

from proxy.endpoints.audio.decoder import BYTES_PER_SECOND, SAMPLE_BYTES, SAMPLES_PER_SECOND
from proxy.endpoints.audio.formats import ENGINE_FORMATS
from proxy.errors import invalid

Fields = list[tuple[str, Any]]

# whisper.cpp does not check a language, and with any other does all the work before it fails.
WHISPER_LANGUAGES = frozenset({
    "af", "am", "ar", "as", "az", "ba", "be", "bg", "bn", "bo", "br", "bs", "ca", "cs", "cy", "da", "de",
    "el", "en", "es", "et", "eu", "fa", "fi", "fo", "fr", "gl", "gu", "ha", "haw", "he", "hi", "hr", "ht",
    "hu", "hy", "id", "is", "it", "ja", "jw", "ka", "kk", "km", "kn", "ko", "la", "lb", "ln", "lo", "lt",
    "lv", "mg", "mi", "mk", "ml", "mn", "mr", "ms", "mt", "my", "ne", "nl", "nn", "no", "oc", "pa", "pl",
    "ps", "pt", "ro", "ru", "sa", "sd", "si", "sk", "sl", "sn", "so", "sq", "sr", "su", "sv", "sw", "ta",
    "te", "tg", "th", "tk", "tl", "tr", "tt", "uk", "ur", "uz", "vi", "yi", "yo", "yue", "zh",
})  # fmt: skip
# So many samples carry a bit each of the cache scope's mark, at this interval and at the end.
MARK_SAMPLES, MARK_EVERY_SECONDS = 64, 10


def for_vllm(fields: dict[str, Any]) -> Fields:
    single = fields | {"response_format": ENGINE_FORMATS[fields["response_format"]], "stream": "false"}
    granularities = single.pop("timestamp_granularities", ())
    return [*single.items(), *(("timestamp_granularities[]", name) for name in granularities)]


def for_whispercpp(fields: dict[str, Any], *, translates: bool) -> Fields:
    """After a request that fails, it keeps that one's fields for the next. So each is always sent."""
    if "language" in fields and fields["language"] not in WHISPER_LANGUAGES:
        raise invalid("language", "This model does not know that language. Give a code such as en, or none.")
    if fields.get("to_language", "en") != "en":
        raise invalid("to_language", "This model translates only into English.")
    if fields["response_format"] == "diarized_json":
        raise invalid("response_format", "This model does not tell speakers apart.")
    return [
        ("response_format", ENGINE_FORMATS[fields["response_format"]]),
        ("language", fields.get("language", "auto")),
        ("prompt", fields.get("prompt", "")),
        ("temperature", fields.get("temperature", 0)),
        ("translate", "true" if translates else "false"),
        # Or some versions would take the last caller's words as this one's prompt.
        ("no_context", "true"),
        # These would cost another pass of the model.
        ("no_language_probabilities", "true"),
        ("split_on_word", "true"),
    ]


def write_form(fields: Fields, samples: bytes, boundary: str, salt: str | None) -> bytes:
    """The boundary must be one that the client cannot guess."""
    part = f"--{boundary}\r\nContent-Disposition: form-data; name="
    head = "".join(f'{part}"{name}"\r\n\r\n{value}\r\n' for name, value in fields)
    head += f'{part}"file"; filename="audio.wav"\r\nContent-Type: audio/wav\r\n\r\n'
    sound = _marked(samples, salt) if salt else [samples]
    return b"".join([head.encode(), _wav_header(len(samples)), *sound, f"\r\n--{boundary}--\r\n".encode()])


def _wav_header(size: int) -> bytes:
    encoding = (1, 1, SAMPLES_PER_SECOND, BYTES_PER_SECOND, SAMPLE_BYTES, 8 * SAMPLE_BYTES)
    return struct.pack("<4sI8sIHHIIHH4sI", b"RIFF", 36 + size, b"WAVEfmt ", 16, *encoding, b"data", size)


def _marked(samples: bytes, salt: str) -> Iterator[bytes | memoryview]:
    """vLLM caches each clip under the hash of its samples, and takes no salt here.

    So the lowest bit of a few samples in every clip spells the scope, which is far too little to hear.
    """
    bits, size = hashlib.shake_256(salt.encode()).digest(MARK_SAMPLES), MARK_SAMPLES * SAMPLE_BYTES
    last, done = len(samples) - size, 0
    for start in (*range(0, last - size, MARK_EVERY_SECONDS * BYTES_PER_SECOND), last):
        mark = bytearray(samples[start : start + size])
        mark[::2] = bytes(low & ~1 | bit & 1 for low, bit in zip(mark[::2], bits, strict=True))
        yield memoryview(samples)[done:start]
        yield bytes(mark)
        done = start + size
