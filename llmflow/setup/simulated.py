"""A stand-in for vLLM, so that the gateway can be tried without a GPU. It runs no model, and says so."""

import asyncio
import hashlib

from aiohttp import web

from llmflow.setup.simulated_answers import MODEL, Answer, Chat, Completion, Message, Response, tokens_in

CONTEXT_LENGTH = 8192
SECONDS_PER_TOKEN = 0.03

_ANSWERS: dict[str, type[Answer]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completion,
    "/v1/messages": Message,
    "/v1/responses": Response,
}


async def start(port: int) -> web.AppRunner:
    app = web.Application(client_max_size=16 << 20)
    app.router.add_get("/health", _health)
    app.router.add_get("/v1/models", _models)
    for path in _ANSWERS:
        app.router.add_post(path, _generate)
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
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), tokens_in(given))
    return web.json_response({"object": "list", "model": MODEL, "data": data, "usage": usage})


async def _generate(request: web.Request) -> web.StreamResponse:
    body = await request.json()
    answer = _ANSWERS[request.path](body)
    if not body.get("stream"):
        await asyncio.sleep(SECONDS_PER_TOKEN * len(answer.words))
        return web.json_response(answer.whole())
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for event in answer.events():
        await asyncio.sleep(SECONDS_PER_TOKEN)
        await response.write(event)
    return response
