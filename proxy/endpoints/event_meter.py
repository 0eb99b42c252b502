"""Meters the streams whose events are named, as those of Responses and Messages are.

These events repeat objects that the client wrote, such as tool schemas and metadata, so no pattern
is safe on their JSON. A delta is known by its first line and never decoded; every other event is.
"""

import re
from typing import Any

from proxy.endpoints.answers import END_MARK, event_data, event_name, read_object
from proxy.endpoints.meter import Meter

_DELTA_TEXT = re.compile(rb'"(?:delta|text|thinking|partial_json)": ?"((?:[^"\\]++|\\.)*+)"')


class EventMeter(Meter):
    # Matches the start of an event that carries a piece of output.
    delta: re.Pattern[bytes]

    def reset(self) -> None:
        super().reset()
        self._text_bytes = 0

    def most_produced(self) -> int:
        """These events have no running count, and one may hold many tokens. None is shorter than a byte."""
        return max(super().most_produced(), self._text_bytes)

    def read_event(self, event: bytes) -> bytes | None:
        if self.delta.match(event):
            self.events += 1
            if self.is_topped_up and (text := _DELTA_TEXT.search(event)):
                self._text_bytes += len(text[1])
            return event
        if (data := event_data(event)) is None or data == END_MARK:
            return None
        payload = read_object(data)
        # Servers of both APIs send the name twice, and others once.
        kind = str(payload.get("type") or event_name(event))
        self.events += kind.endswith((".delta", "content_block_delta"))
        return self.read_payload(kind, payload, event)

    def read_payload(self, kind: str, payload: dict[str, Any], event: bytes) -> bytes | None:
        raise NotImplementedError
