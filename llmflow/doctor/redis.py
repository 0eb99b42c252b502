"""Checks that Redis lets the gateway do all that it will."""

import asyncio
import secrets
from collections.abc import Iterator

import redis

from llmflow.core import secret_key
from llmflow.core.config import Config
from llmflow.core.config.secrets import SecretError
from llmflow.doctor.findings import Finding, Verdict
from proxy.redis.client import FAILURES, blocking_client, describe, installation_of, options_of
from proxy.redis.connection import ScriptConnection

ACL = "its user needs ~llmflow:* &llmflow:* +@all -@dangerous +info"
# By words in Redis's refusal.
_FIXES = {
    "read only": "name the primary in redis.url_file",
    "maxmemory": "raise maxmemory, or give llmflow a Redis of its own",
    "permissions": ACL,
    "can't access": ACL,
    "can't run": ACL,
    "can't publish": ACL,
    "unknown command": "it must be one Redis or Valkey server, 6.2 or later, with scripts enabled",
}


def check_redis(config: Config) -> Iterator[Finding]:
    if not config.redis:
        return
    try:
        is_taken = asyncio.run(_probe(config))
    except FAILURES as error:
        cause = describe(error).partition(" script: ")[0].rstrip(".")
        fixes = (fix for words, fix in _FIXES.items() if words in cause)
        yield Finding(
            Verdict.FAILED, "redis", f"{cause}; {next(fixes, 'mend it, or correct redis.url_file')}"
        )
        return
    if is_taken:
        message = "a gateway with another secret key uses this database; give each its own number"
        yield Finding(Verdict.FAILED, "redis", message)
    else:
        yield Finding(Verdict.OK, "redis", "it takes the script, its writes and its messages")
    yield from _check_settings(config)


async def _probe(config: Config) -> bool:
    try:
        key = secret_key.read(config, config.data_dir).value
    except SecretError:
        # The check of the secrets has reported it.
        key = None
    name = f"doctor-{secrets.token_hex(8)}"
    connection = ScriptConnection(options_of(config), name, 0, lambda topic, event: None)
    try:
        return await connection.probe(installation_of(key) if key else "")
    finally:
        await connection.close()


def _check_settings(config: Config) -> Iterator[Finding]:
    try:
        # Hosted services refuse CONFIG, but answer INFO.
        with blocking_client(config) as client:
            info = client.info()
    except redis.RedisError as error:
        yield Finding(Verdict.UNCHECKED, "redis", f"maxmemory-policy must be noeviction; {describe(error)}")
        return
    if info.get("cluster_enabled"):
        yield Finding(Verdict.FAILED, "redis", "it is part of a Cluster; name a single server")
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        loses_any = policy.startswith("allkeys")
        lost = "slots, holds and spend" if loses_any else "counts of spend and rates"
        message = f"maxmemory-policy is {policy}, so a full Redis would forget {lost}; set it to noeviction"
        yield Finding(Verdict.FAILED if loses_any else Verdict.WARNING, "redis", message)
