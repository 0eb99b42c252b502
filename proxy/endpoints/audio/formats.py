"""Writes an engine's transcript in the format that the client asked for. No engine has all of them."""

import html
import math
import re
from typing import Any

from proxy.endpoints.answers import read_object, write_json
from proxy.endpoints.meter import Meter
from proxy.endpoints.rewriting.parsing import decode
from proxy.engines.failures import broken_answer
from proxy.engines.kinds import WHISPERCPP

# For each format, the one to ask an engine for.
ENGINE_FORMATS = {
    "json": "json",
    "text": "json",
    "verbose_json": "verbose_json",
    "srt": "verbose_json",
    "vtt": "verbose_json",
    "diarized_json": "diarized_json",
}
_CONTENT_TYPES = {"text": b"text/plain", "srt": b"text/plain", "vtt": b"text/vtt"}

Answer = dict[str, Any]


def content_type_for(fields: dict[str, Any]) -> bytes:
    if fields["stream"]:
        return b"text/event-stream; charset=utf-8"
    kind = _CONTENT_TYPES.get(fields["response_format"])
    return kind + b"; charset=utf-8" if kind else b"application/json"


class AudioMeter(Meter):
    """It counts nothing, since the gateway has measured the audio itself."""

    def read_answer(self, body: bytes) -> bytes:
        answer, fields = read_object(body), decode(self.request.body)
        try:
            if self.request.engine is WHISPERCPP:
                _tidy_whispercpp(answer, "word" in fields.get("timestamp_granularities", ()))
            answer["text"] = answer["text"].strip()
            answer["usage"] = {"type": "duration", "seconds": math.ceil(self.request.audio_ms / 1000)}
            written = _events(answer) if fields["stream"] else _write(answer, fields["response_format"])
        except (LookupError, TypeError, AttributeError, ValueError):
            raise broken_answer("The engine's answer was not a transcript.") from None
        self.done = True
        return written


def _write(answer: Answer, response_format: str) -> bytes:
    if response_format == "text":
        text = answer["text"] + "\n"
    elif response_format == "srt":
        cues = enumerate(_cues(answer, ","), start=1)
        text = "".join(f"{number}\n{times}\n{line}\n\n" for number, (times, line) in cues)
    elif response_format == "vtt":
        cues_text = (f"{times}\n{html.escape(line, quote=False)}\n\n" for times, line in _cues(answer, "."))
        text = "WEBVTT\n\n" + "".join(cues_text)
    else:
        return write_json(answer)
    return text.encode(errors="replace")


def _events(answer: Answer) -> bytes:
    events = (
        {"type": "transcript.text.delta", "delta": answer["text"]},
        {"type": "transcript.text.done", "text": answer["text"]},
    )
    return b"".join(b"data: %b\n\n" % write_json(event) for event in events) + b"data: [DONE]\n\n"


def _cues(answer: Answer, mark: str) -> list[tuple[str, str]]:
    """Each on one line, since an empty line would end it."""
    return [
        (f"{_time(segment['start'], mark)} --> {_time(segment['end'], mark)}", line)
        for segment in answer["segments"]
        if (line := " ".join(segment["text"].split()))
    ]


def _time(seconds: float, mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{milliseconds:03}"


def _tidy_whispercpp(answer: Answer, wants_words: bool) -> None:
    """It ends each segment's text with a line break, and what it calls words are tokens."""
    answer["text"] = answer["text"].replace("\n", "")
    words = [word for segment in answer.get("segments", ()) for word in _take_words(segment)]
    if wants_words:
        answer["words"] = words


def _take_words(segment: Answer) -> list[Answer]:
    """A token may hold half a character, so the spelling comes from the segment's text."""
    spans: list[Answer] = []
    for token in segment.pop("words", ()):
        if not spans or token["word"][:1].isspace():
            spans.append({"start": token["start"]})
        spans[-1]["end"] = token["end"]
    texts = re.findall(r"^\S+| \S*", segment["text"])
    return [{"word": text.strip(), **span} for text, span in zip(texts, spans, strict=False) if text.strip()]
