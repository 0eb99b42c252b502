"""Shares changes, failed authentications and findings about servers with the other replicas."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

import orjson

from accounts import auth_failures
from accounts.changes import EVERYTHING, Change, changed
from llmflow.core import config
from proxy.redis.client import FAILURES, RedisClient, blocking_client, describe
from proxy.redis.connection import channels_of

logger = logging.getLogger(__name__)


class Broadcasts:
    def __init__(self, client: RedisClient) -> None:
        self._client = client
        self._has_published = False
        client.listeners |= {"change": self._on_remote_change, "failure": self._on_remote_failure}
        client.on_connect.append(self._on_connect)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        changed.disconnect(publish)
        changed.connect(self._on_change)
        auth_failures.failed.connect(self._on_failure)

    def close(self) -> None:
        changed.disconnect(self._on_change)
        auth_failures.failed.disconnect(self._on_failure)

    def share(self, topic: str, hear: Callable[..., None]) -> Callable[..., Any]:
        """Gives a function whose arguments reach `hear` on the other replicas. Call it on the event loop."""
        replica = self._client.replica
        self._client.listeners[topic] = lambda event: None if event[0] == replica else hear(*event[1:])
        return lambda *event: self._client.post("publish", topic, [replica, *event])

    def _on_change(self, sender: object, change: Change, **signal: Any) -> None:
        if not isinstance(sender, Broadcasts):
            self._has_published = True
            self._publish("change", *change)

    def _on_failure(self, network: bytes, **signal: Any) -> None:
        self._publish("failure", network.hex())

    def _publish(self, topic: str, *event: str | None) -> None:
        self._loop.call_soon_threadsafe(self._client.post, "publish", topic, [self._client.replica, *event])

    def _on_remote_change(self, event: list[Any]) -> None:
        if event[0] != self._client.replica:
            changed.send(sender=self, change=Change(*event[1:]))

    def _on_remote_failure(self, event: list[str]) -> None:
        if event[0] != self._client.replica:
            auth_failures.limit.count_network(bytes.fromhex(event[1]))

    def _on_connect(self) -> None:
        self._client.post("ping", on_answer=self._invalidate_caches)

    def _invalidate_caches(self, is_connected: bool | None) -> None:
        """While it was disconnected, this replica may have missed the others' changes, and they its own."""
        if is_connected:
            changed.send(sender=None if self._has_published else self, change=EVERYTHING)


def publish(change: Change, **signal: Any) -> None:
    """For a process that runs no gateway, such as a management command."""
    try:
        with blocking_client(config.current()) as client:
            for channel in client.pubsub_channels(channels_of(client.get_connection_kwargs()) + "*"):
                client.publish(channel, orjson.dumps([["change", ["", *change]]]))
    except FAILURES as error:
        logger.warning(
            "the replicas will see this change only as their caches expire, as Redis cannot be used: %s",
            describe(error),
        )
