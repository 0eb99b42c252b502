"""Meters the streams whose events are named, as those of Responses and Messages are.

These events repeat objects that the client wrote, such as tool schemas and metadata, so no pattern
is safe on their JSON. A delta is known by its first line and never decoded; every other event is.
"""

import re
from typing import Any

import orjson

from proxy.endpoints.meter import Meter, decode
from proxy.engines.sse import data_of


class EventMeter(Meter):
    # Matches the start of an event that carries a piece of output.
    delta: re.Pattern[bytes]

    def read_event(self, event: bytes) -> bytes | None:
        if self.delta.match(event):
            self.events += 1
            return event
        if (data := data_of(event)) is None:
            return None
        payload = decode(data)
        # Servers of both APIs send the name twice. An error may come with one, or with neither.
        is_error = event.startswith(b"event: error") or payload.get("error")
        kind = "error" if is_error else str(payload.get("type"))
        return self.read_payload(kind, payload, event)

    def read_payload(self, kind: str, payload: dict[str, Any], event: bytes) -> bytes | None:
        raise NotImplementedError


def named_event(kind: str, payload: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b" % (kind.encode(), orjson.dumps(payload))
