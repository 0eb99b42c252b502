"""Keeps this replica's connection and lease. After any trouble it reconnects and sends what it holds."""

import asyncio
import contextlib
import itertools
import logging
import os
import secrets
import ssl
import time
from collections.abc import Callable
from typing import Any

import redis
from django.utils.crypto import salted_hmac

from llmflow.core.config import Config
from llmflow.core.config.redis_url import connection_options
from llmflow.core.config.secrets import SecretError, read_secret
from proxy.errors import ApiError, redis_unavailable
from proxy.redis.connection import DEADLINE_SECONDS, OnAnswer, ScriptConnection
from proxy.redis.sentinel import NoMaster, find_master

logger = logging.getLogger(__name__)

RENEWAL_MS = 1000
LEASE_MS = 5000
RECONNECT_SECONDS = 0.2

FAILURES = (redis.RedisError, OSError, SecretError, ValueError)


def options_of(config: Config) -> dict[str, Any]:
    assert config.redis
    try:
        options = connection_options(read_secret(config.redis.url_file, config))
    except ValueError as error:
        raise SecretError(f"redis.url_file {error}") from None
    if sentinel := config.redis.sentinel:
        if "path" in options:
            raise SecretError("redis.url_file names a socket, but the Sentinels give a host and port")
        password = read_secret(sentinel.password_file, config) if sentinel.password_file else None
        options["host"], options["port"] = find_master(sentinel, password, options)
    return options


def blocking_client(config: Config) -> redis.Redis:
    """For a process that runs no gateway, such as a management command."""
    options = options_of(config)
    # redis-py's blocking connections have the names and arguments of its asynchronous ones.
    kind = getattr(redis.connection, options.pop("connection_class").__name__)
    options |= {"socket_timeout": DEADLINE_SECONDS, "socket_connect_timeout": DEADLINE_SECONDS}
    return redis.Redis.from_pool(redis.ConnectionPool(kind, **options))


def wait_for_older_replicas(config: Config) -> None:
    """They would count the same slots apart, and cannot use a database that has been migrated."""
    with contextlib.suppress(*FAILURES), blocking_client(config) as client:
        for look in itertools.count():
            now = client.time()[0] * 1000
            earlier = "llmflow:leases", "llmflow:2:leases", "llmflow:3:leases"
            if not any(client.zcount(leases, now, "+inf") for leases in earlier):
                return
            if look % 60 == 0:
                logger.warning("a replica of an earlier version is running; waiting until all have stopped")
            time.sleep(1)


def installation_of(key: str | None = None) -> str:
    """The same on all replicas of one installation, since they share the secret key."""
    return salted_hmac("llmflow.redis", "installation", key, algorithm="sha256").hexdigest()


def describe(error: BaseException) -> str:
    """In words of our own, since the client's may quote the URL."""
    if isinstance(error, SecretError | NoMaster):
        return str(error)
    if isinstance(error, redis.ResponseError):
        # A server that does not know HELLO or AUTH quotes its arguments, and the password is one.
        return str(error).partition(", with args")[0]
    if isinstance(error, TimeoutError | redis.TimeoutError):
        return "it does not answer"
    if isinstance(error, redis.AuthenticationError):
        return "it refuses the user name or the password"
    cause = error.__cause__ or error.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({cause.verify_message}); see ssl_ca_certs"
    if isinstance(cause, FileNotFoundError):
        return "a socket or certificate file that the URL names does not exist"
    if isinstance(cause, ssl.SSLError):
        return f"TLS failed ({cause.reason})"
    return "the connection failed"


class RedisClient:
    lease_ms = LEASE_MS

    def __init__(self, config: Config) -> None:
        self.config = config
        # Replica IDs sort by age.
        self.replica = f"{time.time_ns()}-{os.getpid()}-{secrets.token_hex(4)}"
        self.installation = installation_of()
        # Whether Redis answers, and is not waiting for the replicas to send their state again.
        self.is_ready = False
        # True on the oldest replica, which does the work that only one should do.
        self.is_leader = False
        self.replicas = 1
        # Redis forgets what this replica held when it reconnects, so each of these sends its part again.
        self.on_connect: list[Callable[[], None]] = []
        self.on_renewal: list[Callable[[], None]] = []
        self.listeners: dict[str, Callable[[Any], None]] = {"renew": lambda event: self.renew()}
        self._connection: ScriptConnection | None = None
        self._collected: list[tuple[Any, ...]] | None = None
        self._session = 0
        self._next_renewal: asyncio.TimerHandle | None = None
        self._failing = False
        self._tried = asyncio.Event()

    async def start(self) -> None:
        """Waits for the first attempt only: without Redis the gateway starts, and says what is wrong."""
        self._task = asyncio.create_task(self._stay_joined())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._tried.wait(), LEASE_MS / 1000)

    async def close(self) -> None:
        self._stop_renewing()
        self.listeners.clear()
        with contextlib.suppress(ApiError):
            await self.ask("leave")
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)

    def problem(self) -> str | None:
        if self.is_ready:
            return None
        return "the state in Redis is being rebuilt" if self._connection else "Redis cannot be reached"

    def post(self, *step: Any, on_answer: OnAnswer | None = None) -> bool:
        """Says whether there is a connection. The next reconnect makes up for a lost step."""
        if self._collected is not None:
            self._collected.append(step)
        elif self._connection:
            self._connection.post(step, on_answer)
        return self._connection is not None

    def steps_of(self, work: Callable[[], None]) -> list[tuple[Any, ...]]:
        """What `work` posts, unsent, so that it can be part of another step. It gets no answers."""
        self._collected = []
        try:
            work()
            return self._collected
        finally:
            self._collected = None

    async def ask(self, *step: Any) -> Any:
        """The step's result, or a 503. It is carried out even if the caller is cancelled."""
        answered: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

        def on_answer(result: Any) -> None:
            if not answered.done():
                answered.set_result(result)

        if self.post(*step, on_answer=on_answer) and (result := await answered):
            return result
        raise redis_unavailable()

    def renew(self) -> None:
        self._stop_renewing()
        self.post("renew", LEASE_MS, RENEWAL_MS, on_answer=self._note_renewal)

    def use(self, connection: ScriptConnection) -> None:
        self._connection = connection
        self.post("join", RENEWAL_MS, self.installation)
        self.renew()
        for send_state in self.on_connect:
            send_state()

    async def _stay_joined(self) -> None:
        while True:
            try:
                await self._join()
            except FAILURES as error:
                if not self._failing:
                    logger.error("new requests are refused, as Redis cannot be used: %s", describe(error))
            except Exception:
                logger.exception("the connection to Redis failed, and will start again")
            self._failing = True
            self._tried.set()
            await asyncio.sleep(RECONNECT_SECONDS)

    async def _join(self) -> None:
        self._session += 1
        # Read each time, so that a new password or address needs no restart.
        options = await asyncio.wait_for(asyncio.to_thread(options_of, self.config), 5 * DEADLINE_SECONDS)
        connection = ScriptConnection(options, self.replica, self._session, self._on_event)
        try:
            await connection.open()
            self.use(connection)
            has_sentinel = self.config.redis and self.config.redis.sentinel
            await connection.run(*([self._watch_master(options)] if has_sentinel else []))
        finally:
            self._connection, self.is_ready = None, False
            self._stop_renewing()
            await connection.close()

    async def _watch_master(self, options: dict[str, Any]) -> None:
        """A master that has been replaced may go on answering for many seconds."""
        latest = options
        while (latest["host"], latest["port"]) == (options["host"], options["port"]):
            # Twice in the time for which the new master waits for the replicas.
            await asyncio.sleep(RENEWAL_MS / 2000)
            with contextlib.suppress(*FAILURES):
                latest = await asyncio.to_thread(options_of, self.config)
        raise NoMaster("Sentinel has chosen another master")

    def _on_event(self, topic: str, event: Any) -> None:
        if listener := self.listeners.get(topic):
            listener(event)

    def _note_renewal(self, lease: dict[str, Any] | None) -> None:
        if not lease:
            return
        self.is_ready = lease["is_open"]
        self.is_leader, self.replicas = lease["oldest"] == self.replica, lease["replicas"]
        self._stop_renewing()
        self._next_renewal = asyncio.get_running_loop().call_later(lease["again"] / 1000, self.renew)
        if self.is_ready:
            if self._failing:
                logger.info("Redis is in use again")
            self._failing = False
            self._tried.set()
        for callback in self.on_renewal:
            callback()

    def _stop_renewing(self) -> None:
        if self._next_renewal:
            self._next_renewal.cancel()
