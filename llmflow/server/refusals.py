"""The server's own answer to a request that the application will not answer."""

from http import HTTPStatus

from llmflow.core import config
from llmflow.core.request_ids import new_request_id
from proxy.endpoints import error_format_for
from proxy.errors import ApiError
from proxy.http import cors, routes, routing


def refusal(error: ApiError, target: bytes, origin: bytes) -> bytes:
    path = target.partition(b"?")[0].decode("latin-1")
    error_format = error_format_for(routes.canonical(path))
    body = error_format.error_body(error)
    headers = {
        b"content-type": b"application/json",
        b"content-length": b"%d" % len(body),
        b"connection": b"close",
        **dict.fromkeys([b"x-request-id", error_format.request_id_header], new_request_id().encode()),
        **error.headers(),
    }
    if routing.handles(path):
        headers |= cors.headers_for(origin.decode("latin-1"), config.current().cors.origins)
    status_line = b"HTTP/1.1 %d %b" % (error.status, HTTPStatus(error.status).phrase.encode())
    return b"\r\n".join([status_line, *(b"%b: %b" % header for header in headers.items()), b"", body])
