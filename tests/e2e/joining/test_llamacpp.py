"""Real llama-servers join two replicas that had none, serve, and leave, under streaming load."""

import asyncio
import contextlib
import signal

import pytest

from tests.e2e.joining.jobs import job, join_command, joinable, pool_on, shares_on
from tests.e2e.pausing.checks import check_whole
from tests.e2e.pausing.clients import Call, Site
from tests.e2e.pausing.engines import RealEngine
from tests.support.clock import eventually
from tests.support.configuration import write_config
from tests.support.processes import answers, free_port, running, wait_until
from tests.support.real import INSTALLED, SCRIPTS
from tests.support.redis import running_redis
from tests.support.serve import MANAGE, Served

pytestmark = pytest.mark.long

TOKENS = 32
STREAM = RealEngine("llamacpp", "").long_chat(TOKENS) | {"stream": True}
NONE, ONE_SERVER, TWO_SERVERS = (0, 0, 0), (2, 2, 0), (4, 3, 1)


class Cluster:
    def __init__(self, folder, database, redis, stack):
        self._folder, self._stack, self._ports = folder, stack, {name: free_port() for name in "ab"}
        (folder / "dsn").write_text(database)
        (folder / "secret.key").write_text("test-secret-key-0123456789abcdefghijk")
        self._parts = [
            f'secret_key_file = "{folder / "secret.key"}"',
            f'store {{\nkind = "postgres"\ndsn_file = "{folder / "dsn"}"\n}}',
            # A busy machine's slow answer to a check is no fault of a server's.
            'health {\ninterval = "2s"\ntimeout = "20s"\n}',
            redis.hcl,
            *joinable(folder),
        ]

    def replica(self, name):
        """On the same port at each start."""
        address, log = f"127.0.0.1:{self._ports[name]}", self._folder / f"{name}.log"
        path = write_config(self._folder / name, f'listen = "{address}"', *self._parts)
        log.write_text("")
        process = self._stack.enter_context(running([*MANAGE, "serve", "-c", path], log))
        wait_until(lambda: answers(f"http://{address}/healthz"), process, log)
        return Served(path, process, log, f"http://{address}")

    def server(self, name, gateway):
        port = free_port()
        engine = [SCRIPTS / "llama-server", "--port", port]
        command = join_command(self._folder, gateway.url, port, "--name", name, "--lease=15s", "--", *engine)
        started = self._stack.enter_context(job(command, self._folder / f"{name}.log"))
        started.url = f"http://127.0.0.1:{port}"
        return started


class Load:
    """Clients that each stream one answer after another, until the block ends."""

    def __init__(self, site, count):
        self.site, self.calls, self._count, self._is_over = site, [], count, False

    async def __aenter__(self):
        self._client = self.site.client("nlp")
        self._clients = [asyncio.create_task(self._run()) for _ in range(self._count)]
        return self

    async def __aexit__(self, *error):
        self._is_over = True
        await asyncio.gather(*self._clients)
        await self._client.close()

    async def records(self):
        return [await check_whole(self.site, call, TOKENS) for call in self.calls]

    @property
    def in_mid_answer(self):
        return sum(3 <= call.events < TOKENS - 10 for call in self.calls)

    async def _run(self):
        while not self._is_over:
            self.calls.append(call := Call(self._client, STREAM))
            await call


async def until_shares(expected, *replicas):
    for replica in replicas:
        await eventually(lambda r=replica: asyncio.to_thread(lambda: shares_on(r) == expected), timeout=120)


async def until_proved(replica, *servers):
    lines = [f"{server.url} resumes completions" for server in servers]
    await eventually(lambda: all(line in replica.log.read_text() for line in lines), timeout=400)


@pytest.fixture
def cluster(tmp_path, postgres):
    if not (INSTALLED / "smollm2.gguf").exists():
        pytest.skip("llama-server is not installed: run tests/real/llama-server --version")
    with running_redis(tmp_path / "redis") as redis, contextlib.ExitStack() as stack:
        yield Cluster(tmp_path, postgres.new_database(), redis, stack)


async def test_servers_join_serve_outlast_a_restart_and_leave_and_no_stream_fails(cluster):
    gateway = cluster.replica("a")
    assert shares_on(gateway) == NONE
    warned, killed = cluster.server("warned", gateway), cluster.server("killed", gateway)
    await until_shares(TWO_SERVERS, gateway)

    assert gateway.stop() == 0
    gateway = cluster.replica("a")
    assert shares_on(gateway) == TWO_SERVERS
    second = cluster.replica("b")
    assert sorted(server["name"] for server in pool_on(second)["servers"]) == ["chat/killed", "chat/warned"]
    await until_shares(TWO_SERVERS, second)
    await until_proved(second, warned, killed)
    await until_proved(gateway, warned, killed)

    # The streams go through the replica that the servers have never spoken to.
    async with Load(Site(second), 4) as load:
        # More than one server has slots for.
        await eventually(lambda: load.in_mid_answer > 2, timeout=300)
        warned.process.send_signal(signal.SIGUSR1)
        await until_shares(ONE_SERVER, gateway, second)
        assert await asyncio.to_thread(warned.process.wait, 120) == 0
        assert not answers(f"{warned.url}/health")

        # It joins while requests wait, and they would fill it at once.
        last = cluster.server("last", gateway)
        await until_shares(TWO_SERVERS, gateway, second)
        # Until it is proved it runs one stream, and those of the killed server have to wait for its probe.
        proved = f"{last.url} resumes chat"
        await eventually(lambda: load.in_mid_answer > 1 + (proved in second.log.read_text()), timeout=300)
        killed.kill()
        await until_shares(ONE_SERVER, gateway, second)
        await until_proved(second, last)
    records = await load.records()
    assert any(record["moves"] and record["upstream"] == "last" for record in records)

    await eventually(lambda: asyncio.to_thread(lambda: len(pool_on(second)["servers"]) == 1))
    last.process.terminate()
    assert await asyncio.to_thread(last.process.wait, 120) == 0
    await until_shares(NONE, gateway, second)
    assert "server.expired" in gateway.admin("GET", "audit").text
