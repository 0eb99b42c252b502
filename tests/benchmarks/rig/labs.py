"""Labs that call one pool through the gateway, and what its simulated engines saw of them."""

import asyncio
import itertools
import random
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import aiohttp
import orjson
from aiohttp import web

from tests.support.configuration import model, pool
from tests.support.simulated import SimulatedEngine, words

SLOTS = 16
# Slow, so that many pools fit on two cores. As on a GPU, a prompt is read 100 times as fast.
TOKEN_SECONDS, PREFILL_SECONDS = 0.25, 0.0025
PROMPT_TOKENS = 80
PROMPT = " ".join(["word"] * (PROMPT_TOKENS - 3))  # The template adds three.


@dataclass(eq=False, frozen=True)
class Lab:
    """One person's clients. Each waits for an answer, thinks, and asks again."""

    team: str
    clients: int
    seconds: tuple = (2, 6)
    thinks: tuple = (0, 0)
    models: tuple = (0,)
    fields: dict = field(default_factory=dict)
    embeds: int = 0


@dataclass(eq=False)
class Call:
    lab: Lab
    tokens: int
    sent_at: float
    is_whole: bool = False


class Pool:
    """One engine for each model, with 16 slots between them."""

    def __init__(self, name, labs, *, states_max_active):
        self.name, self.labs, self._states_max_active = name, labs, states_max_active
        self.calls, self.failures, self._embeddings = [], Counter(), {}

    async def start(self):
        count = 1 + max(number for lab in self.labs for number in lab.models)
        self._slots = SLOTS // count
        pace = {"token_seconds": TOKEN_SECONDS, "prefill_seconds": PREFILL_SECONDS, "answer": words(200)}
        self._engines = [await SimulatedEngine(slots=self._slots, **pace).start() for _ in range(count)]
        for engine in self._engines:
            engine.reply = self._with_embeddings(engine.reply)

    async def stop(self):
        for engine in self._engines:
            await engine.stop()

    @property
    def hcl(self):
        limit = f"max_active = {self._slots}" if self._states_max_active else ""
        return pool(self.name, SLOTS) + "".join(
            model(engine.url, name=f"{self.name}-{number}", pool=self.name, upstream=limit)
            for number, engine in enumerate(self._engines)
        )

    async def keep_calling(self, session, urls, lab, key, seed):
        chance = random.Random(seed)
        # So that the answers do not all end together.
        await asyncio.sleep(chance.uniform(*lab.thinks) + chance.random())
        while True:
            call = Call(lab, round(chance.uniform(*lab.seconds) / TOKEN_SECONDS), time.monotonic())
            body = {"model": f"{self.name}-{chance.choice(lab.models)}", "user": str(len(self.calls))}
            self.calls.append(call)
            try:
                problem = await _send(session, chance.choice(urls), key, call, body)
            except aiohttp.ClientError as error:
                problem = type(error).__name__
            call.is_whole = not problem
            self.failures.update([problem] if problem else [])
            await asyncio.sleep(1 if problem else chance.uniform(*lab.thinks))

    def runs(self):
        """For each call, when each of its attempts had a slot on an engine."""
        runs, now = defaultdict(list), time.monotonic()
        for run in itertools.chain.from_iterable(engine.generations for engine in self._engines):
            if run.began_at:
                runs[self.calls[int(run.body["user"])]].append((run.began_at, run.ended_at or now))
        return runs | self._embeddings

    def slot_seconds(self, since, until):
        held = Counter()
        for call, runs in self.runs().items():
            seconds = sum(max(0, min(ended, until) - max(began, since)) for began, ended in runs)
            held[call.lab] += seconds * call.lab.fields.get("n", 1)
        return held

    def waits(self, lab, since, until):
        """From sending to a slot on an engine. A call that never got one counts as long as it has waited."""
        runs = self.runs()
        calls = [call for call in self.calls if call.lab is lab and since <= call.sent_at < until]
        return [(min(runs[call])[0] if call in runs else until) - call.sent_at for call in calls]

    def lost_fraction(self):
        """The part of the whole answers' slot time that one undisturbed attempt would not have taken."""
        whole = {call: runs for call, runs in self.runs().items() if call.is_whole}
        taken = sum(ended - began for runs in whole.values() for began, ended in runs)
        needed = sum(PROMPT_TOKENS * PREFILL_SECONDS + call.tokens * TOKEN_SECONDS for call in whole)
        return 1 - needed / taken

    def _with_embeddings(self, generate):
        async def reply(request):
            if not request.path.endswith("/embeddings"):
                return await generate(request)
            body, now = await request.json(), time.monotonic()
            self._embeddings[self.calls[int(body["user"])]] = [(now, now)]
            data = [{"index": index, "embedding": [0.5]} for index in range(len(body["input"]))]
            return web.json_response({"data": data, "usage": {"prompt_tokens": len(data)}})

        return reply


async def _send(session, url, key, call, body):
    """Says what is wrong with the answer, if anything is."""
    lab, chat = call.lab, {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": call.tokens}
    body |= {"input": ["word"] * lab.embeds} if lab.embeds else chat | {"stream": True} | lab.fields
    path = "embeddings" if lab.embeds else "chat/completions"
    async with session.post(
        f"{url}/v1/{path}", json=body, headers={"authorization": f"Bearer {key}"}
    ) as reply:
        text = await reply.read()
    lines = [line[6:] for line in text.splitlines() if line.startswith(b"data: {")]
    events = [orjson.loads(line) for line in lines or [text]]
    if error := events[-1].get("error"):
        return error["code"]
    if lab.embeds:
        return None
    parts = [
        choice.get("delta") or choice.get("message", {}) for event in events for choice in event["choices"]
    ]
    if "".join(part.get("content") or "" for part in parts) != words(call.tokens):
        return "a wrong text"
    return "several IDs" if len({event["id"] for event in events}) > 1 else None
