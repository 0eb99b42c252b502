"""A stand-in for vLLM, so that the gateway can be tried without a GPU. It runs no model, and says so."""

import asyncio
from http import HTTPStatus
from typing import Any

import httptools
import orjson

from llmflow.setup.simulated_answers import ANSWERS, MODEL, Answer, Json, embeddings
from proxy.engines.doubts import SIMULATED

CONTEXT_LENGTH = 8192
MAX_BODY_BYTES = 16 << 20
SECONDS_PER_TOKEN = 0.03


async def start(port: int) -> asyncio.Server:
    return await asyncio.get_running_loop().create_server(_Connection, "127.0.0.1", port)


class _Connection(asyncio.Protocol):
    """Answers one request, and ends the answer by closing. httptools calls the `on_` methods as it parses."""

    def connection_made(self, transport: Any) -> None:
        self._transport, self._parser = transport, httptools.HttpRequestParser(self)
        self._url, self._body = bytearray(), bytearray()
        self._answering: asyncio.Task[None] | None = None

    def connection_lost(self, error: Exception | None) -> None:
        if self._answering:
            self._answering.cancel()

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self._transport.close()

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_body(self, part: bytes) -> None:
        if len(self._body) <= MAX_BODY_BYTES:
            self._body += part

    def on_message_complete(self) -> None:
        self._answering = self._answering or asyncio.create_task(self._answer())

    async def _answer(self) -> None:
        path = self._url.decode().partition("?")[0]
        try:
            if len(self._body) > MAX_BODY_BYTES:
                self._refuse(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
            elif path in ("/health", "/v1/models"):
                entry = {"id": MODEL, "owned_by": SIMULATED, "max_model_len": CONTEXT_LENGTH}
                self._send_json({"data": [entry]})
            elif path == "/v1/embeddings":
                self._send_json(embeddings(orjson.loads(self._body)))
            elif path in ANSWERS:
                await self._generate(ANSWERS[path](orjson.loads(self._body)))
            else:
                self._refuse(HTTPStatus.NOT_FOUND)
        except (ValueError, TypeError, AttributeError, IndexError):  # A body of the wrong shape.
            self._refuse(HTTPStatus.BAD_REQUEST)
        finally:
            self._transport.close()

    async def _generate(self, answer: Answer) -> None:
        if not answer.is_streamed:
            await asyncio.sleep(SECONDS_PER_TOKEN * len(answer.words))
            self._send_json(answer.whole())
            return
        self._send_head(HTTPStatus.OK, "text/event-stream")
        for event in answer.events():
            await asyncio.sleep(SECONDS_PER_TOKEN)
            self._transport.write(event)

    def _refuse(self, status: HTTPStatus) -> None:
        self._send_json({"error": {"message": status.phrase, "code": status.value}}, status)

    def _send_json(self, content: Json, status: HTTPStatus = HTTPStatus.OK) -> None:
        self._send_head(status, "application/json")
        self._transport.write(orjson.dumps(content))

    def _send_head(self, status: HTTPStatus, content_type: str) -> None:
        headers = f"content-type: {content_type}\r\nconnection: close\r\n"
        self._transport.write(f"HTTP/1.1 {status.value} {status.phrase}\r\n{headers}\r\n".encode())
