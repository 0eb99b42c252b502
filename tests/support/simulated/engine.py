"""The recording engine, with a model, slots and a pace."""

import asyncio
import contextlib
import math
import time

import orjson
import pytest
from aiohttp import web

from tests.support.clock import eventually
from tests.support.engine import DONE, FakeEngine, error
from tests.support.simulated import scripts
from tests.support.simulated.formats import FORMATS
from tests.support.simulated.parser import Parser
from tests.support.simulated.scripts import END, END_THINK, LOST_PLACE, THINK, tokenize, words


class Generation:
    """One request that generates."""

    def __init__(self, request, body, allowance):
        self.body, self._request, self._allowance = body, request, allowance
        # How many tokens of the answer it was resumed with, and how many it has generated itself.
        self.resumed_at = self.generated = 0
        # When it got its slot and gave it up, by `time.monotonic`.
        self.began_at = self.ended_at = None
        self.is_finished = False
        self._may_go_on = asyncio.Event()

    async def step(self, tokens=1):
        """Lets it generate that many more, and returns when it has sent them."""
        self._allowance += tokens
        self._may_go_on.set()
        await eventually(lambda: self.generated >= self._allowance or self.ended_at)

    def hold(self):
        self._allowance = self.generated

    def release(self):
        self._allowance = math.inf
        self._may_go_on.set()

    def die(self):
        """Drops its connection, as an engine that is killed does."""
        if self._request.transport:
            self._request.transport.abort()

    async def wait_for_allowance(self):
        while self.generated >= self._allowance:
            self._may_go_on.clear()
            await self._may_go_on.wait()


class SimulatedEngine(FakeEngine):
    """Serves chat and text completions, with one choice. The gateway's probes take no time and no slot.

    All but `kind`, `slots` and `context` can be changed while it runs. `fault` is one of:

    - "ignores_ids": it begins a resumed chat again, as vLLM before 0.27 does;
    - "repeats": it takes in what it is resumed with, and begins its answer again all the same;
    - "stays_in_thought": what follows a resume is reasoning, as with deepseek_v4 and no tool parser;
    - "loses_text": it sends no text after a resume;
    - "loses_text_with_tools": the same if tools are declared, as vLLM's pythonic parser does after a bracket.
    """

    def __init__(self, kind="vllm", *, slots=64, context=32768, **settings):
        super().__init__()
        self.kind, self._slots = kind, asyncio.Semaphore(slots)
        # The answer to a prompt that dictates none, and the one to a probe.
        self.answer, self.probe_answer = words(20), f"<think>{words(12)}</think>{words(12).upper()}"
        # For each token that is generated, and for each of the prompt.
        self.token_seconds = self.prefill_seconds = 0
        # A new generation sends this many tokens, and then waits to be stepped or released.
        self.allowance = math.inf
        self.fault = None
        assert settings.keys() <= vars(self).keys(), settings
        vars(self).update(settings)
        self.generations, self.probes = [], []
        self.pose_as(kind, context)
        self.props = {"total_slots": slots} if kind == "llamacpp" else {}
        self.reply, self.on_probe, self.tokenizer = self._serve, self._serve_probe, self._tokenize

    async def generation(self, number):
        """The request of that number, from 0, once it has sent a token or is allowed none."""
        await eventually(lambda: len(self.generations) > number)
        generation = self.generations[number]
        if self.allowance < math.inf:
            await generation.step(0)
        else:
            await eventually(lambda: generation.generated or generation.ended_at)
        return generation

    def release(self):
        """Lets every generation run to its end, now and from now on."""
        self.allowance = math.inf
        for generation in self.generations:
            generation.release()

    async def kill(self):
        """`await engine.start(engine.port)` brings it back."""
        for generation in self.generations:
            generation.die()
        await self.stop()

    async def _tokenize(self, request):
        body = await request.json()
        text = (
            scripts.render(body["messages"]) if "messages" in body else body.get("prompt") or body["content"]
        )
        if request.path == "/apply-template":
            return web.json_response({"prompt": text.decode()})
        ids = scripts.ids_of(tokenize(text))
        return web.json_response({"count": len(ids), "tokens": ids})

    async def _serve_probe(self, request):
        if request.path in ("/tokenize", "/apply-template"):
            return await self._tokenize(request)
        if not request.path.endswith("/completions"):
            return await error(501)(request)
        self.probes.append(generation := Generation(request, await request.json(), math.inf))
        return await self._generate(request, generation, is_probe=True)

    async def _serve(self, request):
        self.generations.append(generation := Generation(request, await request.json(), self.allowance))
        try:
            async with self._slots:
                generation.began_at = time.monotonic()
                return await self._generate(request, generation, is_probe=False)
        finally:
            generation.ended_at = time.monotonic()

    async def _generate(self, request, generation, *, is_probe):
        body = generation.body
        if self.kind == "vllm" and body.get("max_tokens") == 0:
            return await error(400, "max_tokens must be at least 1, got 0.")(request)
        try:
            form = FORMATS[self.kind](
                body | {"kv_transfer_params": None} if self.fault == "ignores_ids" else body
            )
        except ValueError as refusal:
            return await error(400, str(refusal))(request)
        steps = self._steps(form, generation, is_probe)
        if not body.get("stream"):
            done = [step async for step in steps]
            return web.json_response(form.plain([delta for _, delta, _, _ in done], done[-1][-1]))
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            async for step in steps:
                events = [b"data: %b\n\n" % orjson.dumps(event) for event in form.events(*step)]
                await response.write(b"".join(events) + DONE * generation.is_finished)
        return response

    async def _steps(self, form, generation, is_probe):
        """For each token: itself, its delta, its number, and the reason if it is the last."""
        script = scripts.script_for(form.history, self.probe_answer if is_probe else self.answer)
        place = scripts.place_in(script, form.history)
        generation.resumed_at, said = place, script[: place or 0]
        rest = (*tokenize(LOST_PLACE), END) if place is None else script[place * (self.fault != "repeats") :]
        is_thinking = THINK in said and (END_THINK not in said or self.fault == "stays_in_thought")
        parser = Parser(form.reasoning_field, is_chat=form.is_chat, is_thinking=is_thinking and form.is_chat)
        rest = rest[: max(1, form.body.get("max_tokens", len(rest)))]
        loses_text = self.fault == "loses_text" or (
            self.fault == "loses_text_with_tools" and "tools" in form.body
        )
        due = time.monotonic() + self.prefill_seconds * len(form.history)
        for number, token in enumerate(rest, start=1):
            await generation.wait_for_allowance()
            if not is_probe:
                # From when the last token was due, so that a busy machine does not slow the pace.
                due = max(due + self.token_seconds, time.monotonic() - self.token_seconds)
                await asyncio.sleep(due - time.monotonic())
            delta = parser.read(token, is_last=number == len(rest))
            if place and loses_text:
                delta = {}
            elif number == 1 and said and b"".join(said).decode(errors="replace").endswith("\ufffd"):
                # Resumed after half a character, vLLM sends the whole prompt.
                delta = {"content": b"".join(form.history).decode(errors="replace")}
            finish = "length" if token != END else "tool_calls" if parser.calls else "stop"
            generation.generated, generation.is_finished = number, number == len(rest)
            yield token, delta, number, finish if generation.is_finished else None


async def until_probed(harness, model="smollm2"):
    """Waits until each of a gateway's servers is known to resume."""
    servers = harness.gateway.cluster.servers.values()
    await eventually(
        lambda: all(server.can_resume(model, name) for server in servers for name in ("chat", "completions"))
    )


@pytest.fixture
async def start_simulated():
    started = []

    async def start(*arguments, **settings):
        started.append(await SimulatedEngine(*arguments, **settings).start())
        return started[-1]

    yield start
    for engine in started:
        await engine.stop()
