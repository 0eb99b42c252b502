"""How an error is written for a client. An API that differs from OpenAI's has a subclass."""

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
