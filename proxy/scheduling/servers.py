"""An engine's server: what runs on it, and whether it is well."""

import asyncio
import logging

from llmflow.config import Config
from llmflow.config.schema import Health
from proxy.upstream.client import TRANSPORT_ERRORS, EngineClient

logger = logging.getLogger(__name__)


class Server:
    def __init__(self, base_url: str, config: Config) -> None:
        uses = config.servers[base_url]
        self.name = uses[0][1].name
        self.draining = any(upstream.drain for _, upstream in uses)
        self.client = EngineClient(base_url, config.limits)
        self.healthy = True
        self.active = 0

    async def watch(self, health: Health) -> None:
        failures = 0
        while True:
            failures = 0 if await self._probe(health) else failures + 1
            if self.healthy != (healthy := failures < health.failure_threshold):
                logger.warning(
                    "%s is %s", self.name, "healthy again" if healthy else "failing its health check"
                )
                self.healthy = healthy
            await asyncio.sleep(health.interval)

    async def _probe(self, health: Health) -> bool:
        try:
            async with asyncio.timeout(health.timeout):
                response = await self.client.send("GET", health.path, {})
                await response.aclose()
        except TRANSPORT_ERRORS:
            return False
        return response.is_success
