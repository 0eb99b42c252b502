"""A stand-in for vLLM, so that the gateway can be tried without a GPU. It runs no model, and says so."""

import asyncio
import hashlib
import time
import uuid
from typing import Any

import orjson
from aiohttp import web

MODEL = "simulated"
CONTEXT_LENGTH = 8192
SECONDS_PER_TOKEN = 0.03
REPLY = "This answer is simulated: no model is running. To front a real engine, give its URL as UPSTREAM."


async def start(port: int) -> web.AppRunner:
    app = web.Application(client_max_size=16 << 20)
    app.router.add_get("/health", _health)
    app.router.add_get("/v1/models", _models)
    app.router.add_post("/v1/chat/completions", _complete)
    app.router.add_post("/v1/completions", _complete)
    app.router.add_post("/v1/embeddings", _embed)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    return runner


async def _health(request: web.Request) -> web.Response:
    return web.Response()


async def _models(request: web.Request) -> web.Response:
    return web.json_response({"data": [{"id": MODEL, "max_model_len": CONTEXT_LENGTH}]})


async def _embed(request: web.Request) -> web.Response:
    given = (await request.json()).get("input")
    inputs = given if isinstance(given, list) and not isinstance(given[0], int) else [given]
    vectors = [[byte / 255 for byte in hashlib.sha256(str(item).encode()).digest()[:8]] for item in inputs]
    data = [
        {"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)
    ]
    return web.json_response({"object": "list", "model": MODEL, "data": data, "usage": _usage(given, 0)})


async def _complete(request: web.Request) -> web.StreamResponse:
    answer = _Answer(await request.json(), chat=request.path.endswith("chat/completions"))
    if not answer.streamed:
        await asyncio.sleep(SECONDS_PER_TOKEN * len(answer.words))
        return web.json_response(answer.chunk("".join(answer.words), len(answer.words)))
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for count, word in enumerate(answer.words, start=1):
        await asyncio.sleep(SECONDS_PER_TOKEN)
        await response.write(b"data: %b\n\n" % orjson.dumps(answer.chunk(word, count)))
    totals: dict[str, Any] = answer.chunk("", len(answer.words)) | {"choices": []}
    await response.write(b"data: %b\n\ndata: [DONE]\n\n" % orjson.dumps(totals))
    return response


class _Answer:
    """Each word stands for a token."""

    def __init__(self, body: dict[str, Any], chat: bool) -> None:
        words = [f"{word} " for word in REPLY.split()]
        self.words = words[: body.get("max_tokens") or None]
        self.streamed = bool(body.get("stream"))
        self._chat, self._prompt = chat, body.get("messages" if chat else "prompt")
        self._finish_reason = "stop" if self.words == words else "length"
        self._id = f"simulated-{uuid.uuid4().hex}"

    def chunk(self, text: str, tokens: int) -> dict[str, Any]:
        choice: dict[str, Any] = {
            "index": 0,
            "finish_reason": self._finish_reason if tokens == len(self.words) else None,
        }
        if self._chat:
            kind = "chat.completion.chunk" if self.streamed else "chat.completion"
            choice["delta" if self.streamed else "message"] = {"role": "assistant", "content": text}
        else:
            kind, choice["text"] = "text_completion", text
        head = {"id": self._id, "object": kind, "created": int(time.time()), "model": MODEL}
        return head | {"choices": [choice], "usage": _usage(self._prompt, tokens)}


def _usage(prompt: object, completion_tokens: int) -> dict[str, int]:
    prompt_tokens = len(str(prompt).split())
    total = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total}
