"""The long-lived parts that all requests share."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from prometheus_client import CollectorRegistry

from accounts.actor import Actor
from accounts.services.tree import create_declared
from llmflow.core.config import Config, activate
from llmflow.core.db.queries import run_query
from proxy.accounting import Accounting
from proxy.auth import Authenticator
from proxy.live import LocalLive, SharedLive
from proxy.metrics import Metrics
from proxy.rewrite.isolation import Isolation
from proxy.scheduling import Dispatcher
from proxy.scheduling.dispatcher import engine_keys

if TYPE_CHECKING:
    from proxy.shared import Link

logger = logging.getLogger(__name__)

RESTART_SECONDS = 1


class Part(Protocol):
    async def start(self) -> None: ...

    async def close(self) -> None: ...


class Gateway:
    """Lives on one event loop."""

    link: "Link | None"

    def __init__(self, config: Config, data_dir: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self.config = config
        self.clock = clock
        self.registry = CollectorRegistry()
        self.metrics = Metrics(self.registry)
        self.isolation = Isolation(config)
        self.link, sharing = _sharing(config) if config.redis else (None, [])
        live = SharedLive(self.link) if self.link else LocalLive(clock)
        self.authenticator = Authenticator(config, clock)
        self.accounting = Accounting(config, data_dir, live, clock, self.registry)
        self.dispatcher = Dispatcher(config, live, clock, self.registry)
        # Accounting comes first, so that the dispatcher's history includes what the spool held.
        # Sharing comes last, so that the replica joins the others with what it has read from the ledger.
        self._parts: list[Part] = [self.accounting, self.authenticator, self.dispatcher, *sharing]
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        await _create_declared(self.config)
        for part in self._parts:
            await part.start()
        runs = (self.accounting.run, self.authenticator.run, self.dispatcher.run)
        self._tasks = [asyncio.create_task(_keep_running(run)) for run in runs]

    async def reload(self, config: Config) -> None:
        """All that can fail or block comes first, so that the change itself is one step."""
        isolation, keys = await asyncio.to_thread(lambda: (Isolation(config), engine_keys(config)))
        await _create_declared(config)
        self.config, self.isolation = activate(config), isolation
        self.dispatcher.reload(config, keys)

    def problem(self) -> str | None:
        """Why a load balancer should send nothing here, if there is a reason."""
        return self.accounting.problem() or (self.link.problem() if self.link else None)

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for part in reversed(self._parts):
            await part.close()


def _sharing(config: Config) -> tuple["Link", list[Part]]:
    # A gateway without Redis should not pay for loading its client.
    from proxy.shared import Link, Notices

    link = Link(config)
    return link, [Notices(link), link]


async def _create_declared(config: Config) -> None:
    await run_query(create_declared, Actor.operator("configuration", "system"), config, deadline=120)


async def _keep_running(run: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            return await run()
        except Exception:
            logger.exception("background work failed, and will start again")
            await asyncio.sleep(RESTART_SECONDS)
