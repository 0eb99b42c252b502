"""A real Redis that a test can stop, freeze and empty. LLMFLOW_TEST_REDIS may name Valkey's server."""

import asyncio
import contextlib
import os
import shutil
import signal

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from proxy.redis import connection
from proxy.redis.client import RedisClient
from tests.support.clock import Clock, eventually
from tests.support.processes import free_port, running, wait_until

PROGRAM = os.environ.get("LLMFLOW_TEST_REDIS", "redis-server")
PASSWORD = "test-redis-password"


class RedisServer:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, decode_responses=True, socket_timeout=20)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "url").write_text(self.url + "\n")
        self.hcl = f'redis {{ url_file = "{folder / "url"}" }}'
        self._stack = contextlib.ExitStack()

    def start(self, *more):
        """It comes back empty, unless the test has made it SAVE."""
        options = [*more, "--bind", "127.0.0.1", "--port", self.port, "--requirepass", PASSWORD, "--save", ""]
        log = self.folder / "redis.log"
        self.process = self._stack.enter_context(running([PROGRAM, *options, "--dir", self.folder], log))
        wait_until(self._answers, self.process, log)

    def stop(self):
        self.client.close()
        self.process.kill()
        self._stack.close()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def empty(self):
        self.client.flushdb()

    def held(self):
        """Every count of what requests hold or wait for. It is empty when the cluster is idle."""
        kinds = ("in_flight", "advanced", "held", "admissions", "holds", "provisional", "slots")
        names = [name for name in self.client.keys("llmflow:4:*") if name.split(":")[2] in kinds]
        tickets = [id for name in self.client.keys("llmflow:4:entries:*") for id in self.client.hkeys(name)]
        tickets = {id: "a ticket" for id in tickets if not id.endswith("/servers")}
        return {name.removeprefix("llmflow:4:"): self.client.hgetall(name) for name in names} | tickets

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()


@contextlib.contextmanager
def running_redis(folder):
    if not shutil.which(PROGRAM):
        pytest.skip("Redis is not installed")
    server = RedisServer(folder)
    server.start()
    try:
        yield server
    finally:
        server.stop()


class Sentinel:
    """Watches a master and its standby, and fails over a second after the master has fallen silent."""

    def __init__(self, master, stack):
        folder, port = master.folder, free_port()
        master.client.config_set("repl-diskless-sync-delay", 0, "masterauth", PASSWORD)
        self.standby = RedisServer(folder / "standby")
        self.standby.start("--replicaof", "127.0.0.1", master.port, "--masterauth", PASSWORD)
        # Sentinel closes the connections of the standby that it promotes.
        self.standby.client.set_retry(Retry(NoBackoff(), 2))
        stack.callback(self.standby.stop)
        log = folder / "sentinel.log"
        wait_until(
            lambda: master.client.info().get("slave0", {}).get("state") == "online", master.process, log
        )
        (folder / "sentinel.conf").write_text(f"""
            bind 127.0.0.1
            port {port}
            requirepass sentinel-{PASSWORD}
            sentinel monitor Main 127.0.0.1 {master.port} 1
            sentinel auth-pass Main {PASSWORD}
            sentinel down-after-milliseconds Main 1000
        """)
        process = stack.enter_context(running([PROGRAM, folder / "sentinel.conf", "--sentinel"], log))
        self.client = stack.enter_context(redis.Redis("127.0.0.1", port, password=f"sentinel-{PASSWORD}"))
        wait_until(self._knows_the_standby, process, log)
        (folder / "sentinel-url").write_text(f"redis://:{PASSWORD}@/0")
        (folder / "sentinel-password").write_text(f"sentinel-{PASSWORD}")
        # Nothing listens at the first address.
        self.hcl = f"""redis {{
            url_file = "{folder / "sentinel-url"}"
            sentinel {{
              master        = "Main"
              addresses     = ["127.0.0.1:{free_port()}", "127.0.0.1:{port}"]
              password_file = "{folder / "sentinel-password"}"
            }}
        }}"""

    def _knows_the_standby(self):
        with contextlib.suppress(redis.ConnectionError):
            return any(one["master-link-status"] == "ok" for one in self.client.sentinel_slaves("Main"))


@pytest.fixture
def redis_server(tmp_path):
    with running_redis(tmp_path / "redis") as server:
        yield server


class RedisClock(Clock):
    """Stands in for the clock that the script reads."""

    def __init__(self, server):
        super().__init__()
        self._server = server
        self.advance(0)

    def advance(self, seconds):
        super().advance(seconds)
        # In another database, which emptying the gateway's leaves alone.
        with redis.Redis.from_url(self._server.url[:-1] + "1") as client:
            client.set("now", int(self.now))


@pytest.fixture
def clock(redis_server, monkeypatch):
    read = "redis.call('SELECT', 1) and { redis.call('GET', 'now'), 0, redis.call('SELECT', 0) }"
    monkeypatch.setattr(connection, "SCRIPT", connection.SCRIPT.replace("redis.call('TIME')", read))
    return RedisClock(redis_server)


@pytest.fixture
async def join(redis_server, clock, configure):
    """Gives `part(client)` for a new replica, once Redis is ready. The clients are in `join.clients`."""

    async def join(part):
        client = RedisClient(configure(redis_server.hcl))
        made, starting = part(client), asyncio.create_task(client.start())
        await eventually(lambda: client.problem() != "Redis cannot be reached")
        await client.ask("ping")
        if not client.is_ready:
            clock.advance(1)
            client.renew()
        await starting
        join.clients.append(client)
        return made

    join.clients = []
    yield join
    for client in join.clients:
        await client.close()
