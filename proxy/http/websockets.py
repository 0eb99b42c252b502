"""Refuses a WebSocket on the inference API, under a server that passes the handshake on as one."""

from proxy.endpoints.error_formats import OPENAI
from proxy.errors import no_websocket
from proxy.http.request import Scope, Send


async def refuse(scope: Scope, send: Send) -> None:
    error, headers = no_websocket(), [(b"content-type", b"application/json")]
    await send({"type": "websocket.http.response.start", "status": error.status, "headers": headers})
    await send({"type": "websocket.http.response.body", "body": OPENAI.error_body(error)})
