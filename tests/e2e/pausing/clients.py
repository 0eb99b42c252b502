"""The official SDK through `serve`, on a gateway whose servers have all passed their probes."""

import asyncio
import contextlib
import time

import openai

from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.serve import serving

RECLAIM_AFTER = 0.3


class Call:
    """One request, and what its client has received so far. Await it for its end."""

    def __init__(self, client, body):
        self.thought = self.content = self.call = ""
        self.ids, self.finishes, self.usages, self.events = set(), [], [], 0
        self.sent_at, self.first_at, self.ended_at = time.monotonic(), None, None
        self._task = asyncio.create_task(self._run(client, {"model": "chat", "temperature": 0} | body))

    def __await__(self):
        yield from self._task.__await__()
        return self

    async def has_had(self, events):
        await eventually(lambda: self.events >= events or self._task.done(), timeout=300)
        assert not self._task.done(), self._task.result() or "it ended too soon"

    @property
    def answer(self):
        return self.thought, self.content, self.call, self.finishes

    async def _run(self, client, body):
        create = client.chat.completions.create if "messages" in body else client.completions.create
        if body.get("stream"):
            stream = await create(**body, stream_options={"include_usage": True})
            self.request_id = stream.response.headers["x-request-id"]
            async for chunk in stream:
                self._take(chunk)
        else:
            self._take(whole := await create(**body))
            self.request_id = whole._request_id
        self.ended_at = time.monotonic()

    def _take(self, chunk):
        self.first_at, self.events = self.first_at or time.monotonic(), self.events + 1
        self.ids.add(chunk.id)
        self.usages += [chunk.usage] if chunk.usage else []
        for choice in chunk.to_dict()["choices"]:
            said = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
            self.thought += said.get("reasoning") or said.get("reasoning_content") or ""
            self.content += said.get("content") or ""
            for function in (call["function"] for call in said.get("tool_calls") or []):
                self.call += (function.get("name") or "") + (function.get("arguments") or "")
            self.finishes += [choice["finish_reason"]] if choice.get("finish_reason") else []


class Site:
    def __init__(self, served):
        self.served, self._clients = served, []

    def client(self, team):
        """On a key of its own."""
        key = self.served.admin("POST", "keys", {"team": team}).raise_for_status().json()
        client = openai.AsyncOpenAI(base_url=f"{self.served.url}/v1", api_key=key["key"], max_retries=0)
        client.key_id = key["id"]
        self._clients.append(client)
        return client

    async def record_of(self, call):
        def stored():
            found = self.served.admin("GET", f"requests/{call.request_id}")
            return found.is_success and found.json()

        return await eventually(lambda: asyncio.to_thread(stored))

    def spend_of(self, client):
        rows = self.served.admin("GET", "spend?from=2000-01-01&to=2100-01-01&group_by=key").json()["data"]
        return next(row for row in rows if row["key"] == client.key_id)


def cluster(kind, urls):
    """North owns three quarters, so south borrows all of two slots, and all but one of four."""
    extra = f'reclaim_after = "{RECLAIM_AFTER}s"\nmax_pause = "120s"'
    return pool(capacity=2 * len(urls), extra=extra), model(*urls, engine=kind, upstream="max_active = 2")


@contextlib.asynccontextmanager
async def site_on(folder, kind, *urls, settings=""):
    with contextlib.ExitStack() as stack:
        # In a thread, since a relay on this loop has to answer while the gateway starts.
        served = await asyncio.to_thread(stack.enter_context, serving(folder, settings, *cluster(kind, urls)))
        passed = [f"{url} resumes {endpoint}" for url in urls for endpoint in ("chat", "completions")]
        await eventually(lambda: all(line in served.log.read_text() for line in passed), timeout=400)
        site = Site(served)
        try:
            yield site
        finally:
            for client in site._clients:
                await client.close()
