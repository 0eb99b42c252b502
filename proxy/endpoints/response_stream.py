"""What the client of a Responses stream has seen, so that the gateway's own events fit in with it.

Clients require `response.created` first, and the same ID in every later event that has one.
"""

import time
import uuid
from typing import Any

from proxy.endpoints.answers import named_event
from proxy.endpoints.error_formats import ErrorFormat, StreamFormat
from proxy.errors import ApiError

_KEPT_FIELDS = ("id", "object", "created_at", "model")


class ResponsesErrors(ErrorFormat):
    def error_event(self, error: ApiError, **fields: int) -> bytes:
        # The API's own event is flat, but only a nested error makes OpenAI's SDK raise.
        described = self.describe(error)
        return named_event("error", described | {"type": "error", "error": described, **fields}) + b"\n\n"


RESPONSES = ResponsesErrors()


class ResponseStream(StreamFormat):
    def __init__(self, model: str) -> None:
        self._model = model
        # The engine's opening events. Until they go out, another attempt can replace them unseen.
        self.opening: dict[str, dict[str, Any]] = {}
        # What names the response, once the client has been told.
        self.head: dict[str, Any] = {}
        self.events_sent = 0

    def open(self) -> list[bytes]:
        """The events that have to go before the first other one."""
        own = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model,
            "status": "in_progress",
            "output": [],
        }
        created: dict[str, Any] = {"type": "response.created", "sequence_number": 0, "response": own}
        opening, self.opening = {"response.created": created} | self.opening, {}
        response = own | opening["response.created"]["response"]
        self.head = {field: response[field] for field in _KEPT_FIELDS}
        self.events_sent = len(opening)
        # llama.cpp leaves out fields that clients require.
        return [
            named_event(kind, event | {"response": own | event["response"] | {"id": self.head["id"]}})
            for kind, event in opening.items()
        ]

    def heartbeat(self) -> bytes:
        """OpenAI's own. Codex gives up on a stream that has only comments."""
        opening = [] if self.head else self.open()
        beat = named_event("keepalive", {"type": "keepalive", "sequence_number": self.events_sent - 1})
        return b"\n\n".join([*opening, beat, b""])

    def failure(self, error: ApiError) -> bytes | None:
        """SDKs raise at the first of these events, and Codex reads only the second."""
        if not self.head:
            return None
        cause = RESPONSES.describe(error)
        failed = {
            "type": "response.failed",
            "sequence_number": self.events_sent + 1,
            "response": self.head | {"status": "failed", "output": [], "error": cause},
            # In every API, the last event of a broken stream has this.
            "error": cause,
        }
        first = RESPONSES.error_event(error, sequence_number=self.events_sent)
        return first + named_event("response.failed", failed) + b"\n\n"
