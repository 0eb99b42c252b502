"""A recording engine on loopback, for the timing and faults that a real one cannot be made to produce.

Set `engine.reply` to any aiohttp handler; the functions here make the usual ones.
"""

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from aiohttp import web

from proxy.limits.tokenizer import ID_SUFFIX

CAPTURES = Path(__file__).parent.parent / "captures"
DONE = b"data: [DONE]\n\n"


@dataclass
class Received:
    path: str
    headers: dict
    body: dict


class FakeEngine:
    def __init__(self):
        self.reply = answer()
        self.received = []
        # What answers the gateway's own requests for a prompt's length.
        self.tokenizer = error(404)
        self.tokenizer_info = no_such_route
        self.health_status = 200
        self.props, self.metrics = {}, None
        # What /v1/models lists. Once that names an engine, the gateway's probes go to `on_probe`.
        self.models, self.on_probe = [], error(501)
        # What answers /v1/models instead, if anything.
        self.on_listing = None
        self.running = self.most_running = self.cancelled = 0

    async def start(self, port=0):
        app = web.Application(client_max_size=64 << 20)
        app.router.add_get("/health", self._health)
        app.router.add_get("/props", self._props)
        app.router.add_get("/slots", self._slots_page)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/tokenizer_info", self._tokenizer_info)
        app.router.add_post("/{path:.*}", self._post)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", port).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    async def stop(self):
        if self._runner.server:
            await self._runner.cleanup()

    async def _health(self, request):
        return web.Response(status=self.health_status)

    async def _props(self, request):
        return web.json_response(self.props)

    async def _slots_page(self, request):
        return web.Response(status=404)

    async def _metrics(self, request):
        return web.Response(status=404 if self.metrics is None else 200, text=self.metrics)

    async def _tokenizer_info(self, request):
        return await self.tokenizer_info(request)

    async def _models(self, request):
        return await self.on_listing(request) if self.on_listing else web.json_response({"data": self.models})

    def pose_as(self, engine, context=512):
        meta = {"n_ctx": context, "n_vocab": 1000}
        self.models = [{"id": "smollm2", "owned_by": engine, "max_model_len": context, "meta": meta}]

    async def _post(self, request):
        if request.headers.get("x-request-id", "").startswith("probe_"):
            return await self.on_probe(request)
        headers = {name.lower(): value for name, value in request.headers.items()}
        if headers.get("x-request-id", "").endswith(ID_SUFFIX):
            return await self.tokenizer(request)
        self.received.append(Received(request.path, headers, await request.json()))
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            return await self.reply(request)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        finally:
            self.running -= 1


def usage(prompt=10, completion=3, cached=None):
    details = None if cached is None else {"cached_tokens": cached}
    return {"prompt_tokens": prompt, "completion_tokens": completion, "prompt_tokens_details": details}


def event(payload):
    return b"data: " + json.dumps(payload).encode() + b"\n\n"


def delta(text, *, counts=None, finish=None, index=0):
    choice = {"index": index, "delta": {"content": text}, "finish_reason": finish}
    return event({"model": "smollm2", "choices": [choice], **({"usage": counts} if counts else {})})


def answer(prompt=10, completion=3, cached=None):
    """Answers as vLLM would, plain or streamed as asked."""

    async def reply(request):
        total = usage(prompt, completion, cached)
        if not (await request.json()).get("stream"):
            choice = {
                "index": 0,
                "message": {"role": "assistant", "content": "Hello"},
                "finish_reason": "stop",
            }
            return web.json_response({"model": "smollm2", "choices": [choice], "usage": total})
        deltas = [delta("word ", counts=usage(prompt, number)) for number in range(1, completion)]
        last = delta("end", counts=usage(prompt, completion), finish="stop")
        return await stream(*deltas, last, event({"model": "smollm2", "choices": [], "usage": total}), DONE)(
            request
        )

    return reply


class PrefixCache:
    """A reply with vLLM's cached counts. On the paths in `ignores_salt`, all callers share its cache."""

    def __init__(self, ignores_salt=()):
        self._seen, self._ignores_salt = set(), ignores_salt

    async def __call__(self, request):
        body = await request.json()
        salt = None if request.path in self._ignores_salt else body.get("cache_salt")
        prompt = (salt, str([body.get(field) for field in ("messages", "prompt", "input")]))
        cached = 64 if prompt in self._seen else 0
        self._seen.add(prompt)
        return await answer(prompt=80, cached=cached)(request)


def stream(*steps):
    """Sends each step that is bytes, and waits at each that is an `asyncio.Event`."""

    async def reply(request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for step in steps:
            await (step.wait() if isinstance(step, asyncio.Event) else response.write(step))
        return response

    return reply


def hang_up(*steps):
    """Like `stream`, but then drops the connection, as an engine that is killed does."""

    async def reply(request):
        response = await stream(*steps)(request) if steps else web.Response()
        request.transport.abort()
        return response

    return reply


def in_turn(*replies):
    """Each request gets the next reply, and the last one is repeated."""
    left = list(replies)
    return lambda request: (left.pop(0) if len(left) > 1 else left[0])(request)


def after(gate, then=None):
    """Sends nothing, not even headers, until `gate` is set."""

    async def reply(request):
        await gate.wait()
        return await (then or answer())(request)

    return reply


def never():
    return after(asyncio.Event())


def error(status, message="It broke."):
    async def reply(request):
        return web.json_response({"error": {"message": message, "code": status}}, status=status)

    return reply


async def no_such_route(request):
    """As vLLM answers."""
    return web.json_response({"detail": "Not Found"}, status=404)


def capture(name):
    """A recorded answer's status and body."""
    head, _, body = (CAPTURES / f"{name}.txt").read_bytes().partition(b"\r\n\r\n")
    return int(head.split()[1]), body


def replay(name):
    async def reply(request):
        status, body = capture(name)
        return web.Response(status=status, body=body)

    return reply


@pytest.fixture
async def start_engine():
    started = []

    async def start():
        started.append(await FakeEngine().start())
        return started[-1]

    yield start
    for engine in started:
        await engine.stop()


@pytest.fixture
async def engine(start_engine):
    return await start_engine()
