"""A model that servers may join, and the calls by which they do."""

import json

import pytest

from accounts.models import AuditEntry
from fairshare.servers import ServerState
from llmflow.core.db.queries import run_query
from tests.support.clock import eventually
from tests.support.configuration import model
from tests.support.engine import FakeEngine

POOL = 'pool "main" {}'


def token_of(name):
    return f"join-token-of-{name}-0123456789abcdefghijkl"


@pytest.fixture
def joinable(tmp_path):
    """Gives the block of a model with a join block, and writes its token."""

    def block(*urls, name="chat", networks=("127.0.0.0/8",), rules="", extra="", token=None):
        (tmp_path / f"{name}.token").write_text(token or token_of(name))
        join = f'join {{\ntoken_file = "{name}.token"\nnetworks = {json.dumps(networks)}\n{rules}\n}}'
        return model(*urls, name=name, extra=f"{join}\n{extra}")

    return block


@pytest.fixture
async def new_engine():
    """Starts engines that list the tests' model."""
    started = []

    async def start():
        started.append(await FakeEngine().start())
        started[-1].models = [{"id": "smollm2"}]
        return started[-1]

    yield start
    for engine in started:
        await engine.stop()


def put(harness, name, url, *, key=token_of("chat"), client="127.0.0.1", **fields):  # noqa: B008
    body = {"model": "chat", "base_url": url, "max_active": 4} | fields
    return harness.request("PUT", f"/admin/servers/{name}", body, key=key, client=client)


def delete(harness, name, *, key=token_of("chat")):  # noqa: B008
    return harness.request("DELETE", f"/admin/servers/{name}", key=key)


async def join(harness, name, url, **fields):
    """Returns once the server is in service."""
    reply = await put(harness, name, url, **fields)
    assert reply.status == 201, reply.body
    await eventually(lambda: harness.gateway.cluster.servers[url].state is ServerState.UP)
    return reply


async def audited():
    entries = AuditEntry.objects.filter(action__startswith="server.").order_by("number")
    return await run_query(lambda: list(entries.values_list("action", "target")))
