"""How the gateway writes its own errors and events. An API that differs from OpenAI's has a subclass."""

import orjson

from proxy.errors import ApiError


class ErrorFormat:
    # Where this API's clients look for the request's ID.
    request_id_header = b"x-request-id"

    def describe(self, error: ApiError) -> dict[str, str | None]:
        return {"message": error.message, "type": error.type, "param": error.param, "code": error.code}

    def error_body(self, error: ApiError) -> bytes:
        return orjson.dumps({"error": self.describe(error)})

    def error_event(self, error: ApiError) -> bytes:
        return b"data: %s\n\n" % self.error_body(error)


OPENAI = ErrorFormat()


class StreamFormat:
    """What the gateway itself puts into one request's stream. It outlasts attempts, and holds no prompt."""

    def heartbeat(self) -> bytes:
        return b": keep-alive\n\n"

    def failure(self, error: ApiError) -> bytes | None:
        """The events that end a stream that has begun, if the API's error event is not enough."""
        return None
