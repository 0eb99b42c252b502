"""Relays the usual event of vLLM's stream without decoding it.

Nearly every event is the one before it with another text, token ID and counts. So once the splice and
the meter have passed one, what they would make of the next is known. Any other event is left to them.
"""

import functools
import re

from proxy.endpoints.answers import read_json
from proxy.endpoints.completion_meter import CompletionMeter
from proxy.endpoints.meter import Meter
from proxy.endpoints.splice import Splice
from proxy.engines.resuming import TokenProgress, is_word
from proxy.engines.sse import EventReader

# After so many, an event takes the long way, on which what is kept enters the account of memory.
MAX_TOKENS_IN_A_ROW = 256
MAX_EVENT_BYTES, MAX_HELD_EVENTS = 1024, 8
# An engine whose events all differ would otherwise cost a new pattern for each.
MAX_UNUSED_SAMPLES = 4

_TEXT = rb'"(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})++"'
_COUNTS = rb"\{[^{}\n]*+(?:\{[^{}\n]*+\}[^{}\n]*+)*+\}"
# A quote in a string is always escaped, so these find only the engine's own fields.
_TEXT_FIELD = re.compile(rb'"(?:content|text|reasoning|reasoning_content)":(%b)' % _TEXT)
_AFTER_TEXT = re.compile(rb'(.*"token_ids":\[)[0-9]+(\].*"usage":)%b(.*)' % _COUNTS)


class Shortcut:
    """For one attempt."""

    def __init__(self, splice: Splice, progress: TokenProgress, meter: CompletionMeter) -> None:
        self._splice, self._progress, self._meter = splice, progress, meter
        self._tokens_left = self._unused_samples = 0
        # Events since the last checkpoint, as they came. To the splice they have yet to arrive.
        self._held = b""

    def learn(self, outgoing: bytes) -> None:
        """Takes the splice's latest event as a sample, if it can. The meter made `outgoing` of it."""
        sample = self._splice.latest_checkpoint
        if not 0 < len(sample) <= MAX_EVENT_BYTES or self._unused_samples >= MAX_UNUSED_SAMPLES:
            return
        self._unused_samples += 1
        texts, sent = list(_TEXT_FIELD.finditer(sample)), _TEXT_FIELD.search(outgoing)
        if len(texts) == 1 and sent and (after := _AFTER_TEXT.fullmatch(sample, texts[0].end())):
            self._head, self._pattern = sample[: texts[0].start(1)], _pattern_from_text(*after.groups())
            self._before, self._after = outgoing[: sent.start(1)], outgoing[sent.end() :] + b"\n\n"
            self._tokens_left = min(self._progress.room(), MAX_TOKENS_IN_A_ROW)

    def take(self, piece: bytes) -> tuple[bytes, bytes]:
        """Returns the events to send, and the part of the stream that has to take the long way."""
        data, outgoing, events, ids = self._held + piece, b"", b"", b""
        place = passed = count = 0
        while (
            count < self._tokens_left
            and data.startswith(self._head, place)
            and (match := self._pattern.match(data, place + len(self._head)))
        ):
            text, id, counts = match.groups()
            events, ids = events + self._before + text + self._after, ids + b"," + id
            place, count = match.end(), count + 1
            # Most words are plain ASCII, which needs no decoding.
            if text[1:-1].lstrip().isalnum() or is_word(read_json(text).lstrip()):
                self._progress.keep_more(ids, count)
                self._meter.count_more(counts, count)
                self._tokens_left, self._unused_samples = self._tokens_left - count, 0
                outgoing, passed, events, ids, count = outgoing + events, place, b"", b"", 0
        if place == len(data) and count <= MAX_HELD_EVENTS and place - passed <= count * MAX_EVENT_BYTES:
            self._held = data[passed:]
            return outgoing, b""
        self._held, self._tokens_left = b"", 0
        return outgoing, data[passed:]


def shortcut_for(events: EventReader, meter: Meter) -> Shortcut | None:
    if not (isinstance(events, Splice) and isinstance(meter, CompletionMeter)):
        return None
    # A client's own running counts differ in every event that it is sent.
    if meter.request.work.wants_running_counts or not isinstance(events.progress, TokenProgress):
        return None
    return Shortcut(events, events.progress, meter)


@functools.lru_cache(16)
def _pattern_from_text(before_id: bytes, before_counts: bytes, end: bytes) -> re.Pattern[bytes]:
    parts = _TEXT, re.escape(before_id), re.escape(before_counts), _COUNTS, re.escape(end)
    return re.compile(rb"(%b)%b(0|[1-9][0-9]{0,8})%b(%b)%b\n\n" % parts)
