"""The ASGI application in this process, called as a server would call it."""

import asyncio
import json
import time

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from budgets.models import UsageRecord
from llmflow.asgi import application
from llmflow.core.db.queries import run_query
from proxy import runtime
from proxy.gateway import Gateway
from tests.support.accounts import make_key
from tests.support.clock import eventually
from tests.support.configuration import MASTER_KEY, model, pool

CHAT = {"model": "chat", "messages": [{"role": "user", "content": "Say hello."}]}


class Reply:
    """A request in progress. Await it for the end of the response."""

    def __init__(self, scope, body):
        self.status, self.headers, self.body = None, {}, b""
        self.on_last_byte = lambda: None
        # Clear it to be a client that has stopped reading.
        self.reading = asyncio.Event()
        self.reading.set()
        self._inbox = asyncio.Queue()
        self._inbox.put_nowait({"type": "http.request", "body": body})
        self.task = asyncio.create_task(application(scope, self._inbox.get, self._send))

    async def _send(self, message):
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self.headers = {name.decode().lower(): value.decode() for name, value in message["headers"]}
            return
        if not message.get("more_body"):
            self.on_last_byte()
        self.body += message.get("body", b"")
        await self.reading.wait()

    def __await__(self):
        yield from self.task.__await__()
        return self

    async def until(self, text, times=1):
        await eventually(lambda: self.body.count(text) >= times)

    async def disconnect(self):
        self._inbox.put_nowait({"type": "http.disconnect"})
        await self

    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return (self.events[-1] if self.events else self.json())["error"]

    @property
    def events(self):
        data = [line[6:] for line in self.body.decode().split("\n") if line.startswith("data: ")]
        return [item if item == "[DONE]" else json.loads(item) for item in data]


class Harness:
    def __init__(self, gateway):
        self.gateway = gateway
        self.replies = []

    async def new_key(self, team="nlp", **fields):
        return (await run_query(lambda: make_key(team, **fields)))[1]

    def request(self, method, path, body=b"", *, key=None, headers=None, client="127.0.0.1"):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        sent = {
            "authorization": f"Bearer {key or self.key}",
            "content-length": str(len(body)),
            **(headers or {}),
        }
        path, _, query = path.partition("?")
        scope = {
            "type": "http",
            "method": method,
            "path": path,
            "query_string": query.encode(),
            "headers": [(name.lower().encode(), value.encode()) for name, value in sent.items() if value],
            "client": [client, 50000],
        }
        self.replies.append(Reply(scope, body))
        return self.replies[-1]

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, body, **options):
        return self.request("POST", path, body, **options)

    def chat(self, *, key=None, headers=None, client="127.0.0.1", **fields):
        return self.post("/v1/chat/completions", CHAT | fields, key=key, headers=headers, client=client)

    def admin(self, method, path, body=b""):
        return self.request(method, f"/admin/{path}", body, key=MASTER_KEY)

    async def records(self):
        await self.gateway.unrecorded.finish_recounts()
        await self.gateway.ledger.flush()
        return await run_query(lambda: list(UsageRecord.objects.order_by("finished_at")))

    async def record(self):
        (only,) = await self.records()
        return only

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(generate_latest(self.gateway.registry).decode())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    async def stop(self):
        for reply in self.replies:
            reply.task.cancel()
        await asyncio.gather(*(reply.task for reply in self.replies), return_exceptions=True)
        await runtime.stop()


@pytest.fixture
async def start_gateway(transactional_db, configure, tmp_path):
    """Starts a gateway on the base configuration plus the given HCL. Its `key` belongs to team nlp."""
    started = []

    async def start(*parts, clock=time.monotonic, **options):
        if started:
            await started.pop().stop()
        gateway = Gateway(configure(*parts, **options), tmp_path / "data", clock)
        await gateway.start()
        runtime.running = gateway
        started.append(Harness(gateway))
        started[-1].key = await started[-1].new_key()
        return started[-1]

    yield start
    if started:
        await started.pop().stop()


@pytest.fixture
async def gateway(start_gateway, engine):
    """The usual case: the model "chat" on one vLLM, in a pool of four."""
    return await start_gateway(pool(), model(engine.url))
