"""Asks Redis Sentinel which server is the master."""

from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError

from llmflow.core.config.schema.dependencies import Sentinel

DEADLINE_SECONDS = 0.4


class NoMaster(redis.RedisError):
    pass


def find_master(sentinel: Sentinel, password: str | None, options: dict[str, Any]) -> tuple[str, int]:
    """`options` are the master's. If it needs TLS, so do the Sentinels."""
    settings = {name: value for name, value in options.items() if name.startswith("ssl_")} | {
        "ssl": options["connection_class"].__name__ == "SSLConnection",
        "password": password,
        "socket_timeout": DEADLINE_SECONDS,
        "socket_connect_timeout": DEADLINE_SECONDS,
        "retry": Retry(NoBackoff(), 0),
    }
    try:
        with redis.Sentinel(sentinel.addresses, sentinel_kwargs=settings) as sentinels:
            return sentinels.discover_master(sentinel.master)
    except MasterNotFoundError:
        tls = ", and that the URL's TLS options fit the Sentinels" if settings["ssl"] else ""
        fix = f"check sentinel.addresses, master and password_file{tls}"
        raise NoMaster(f'no Sentinel names a working master "{sentinel.master}"; {fix}') from None
