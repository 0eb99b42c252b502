"""Passes changes and failed authentications on to the other replicas, and theirs to this one."""

import asyncio
import logging
from typing import Any

import orjson
import redis

from accounts import auth_failures
from accounts.changes import EVERYTHING, Change, changed
from llmflow.core import config
from proxy.shared.connection import DEADLINE_SECONDS, channels_of
from proxy.shared.link import FAILURES, Link, describe, url_of

logger = logging.getLogger(__name__)


class Notices:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._has_told = False
        link.listeners |= {"change": self._hear_change, "failure": self._hear_failure}
        link.on_join.append(self._greet)

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        changed.disconnect(publish)
        changed.connect(self._on_change)
        auth_failures.failed.connect(self._on_failure)

    async def close(self) -> None:
        changed.disconnect(self._on_change)
        auth_failures.failed.disconnect(self._on_failure)

    def _on_change(self, sender: object, change: Change, **signal: Any) -> None:
        if not isinstance(sender, Notices):
            self._has_told = True
            self._tell("change", *change)

    def _on_failure(self, network: bytes, **signal: Any) -> None:
        self._tell("failure", network.hex())

    def _tell(self, topic: str, *news: str | None) -> None:
        self._loop.call_soon_threadsafe(self._link.post, "tell", topic, [self._link.replica, *news])

    def _hear_change(self, news: list[Any]) -> None:
        if news[0] != self._link.replica:
            changed.send(sender=self, change=Change(*news[1:]))

    def _hear_failure(self, news: list[str]) -> None:
        if news[0] != self._link.replica:
            auth_failures.limit.count_network(bytes.fromhex(news[1]))

    def _greet(self) -> None:
        self._link.post("ping", on_answer=self._distrust_caches)

    def _distrust_caches(self, has_joined: bool | None) -> None:
        """This replica may have missed the others' changes, and they any that it has told of."""
        if has_joined:
            changed.send(sender=None if self._has_told else self, change=EVERYTHING)


def publish(change: Change, **signal: Any) -> None:
    """For a process that runs no gateway, such as a management command."""
    timeouts = {"socket_timeout": DEADLINE_SECONDS, "socket_connect_timeout": DEADLINE_SECONDS}
    try:
        url = url_of(config.current())
        with redis.Redis.from_url(url, **timeouts) as client:
            for channel in client.pubsub_channels(channels_of(url) + "*"):
                client.publish(channel, orjson.dumps([["change", ["", *change]]]))
    except FAILURES as error:
        logger.warning(
            "the replicas will see this change only as their caches expire, as Redis cannot be used: %s",
            describe(error),
        )
