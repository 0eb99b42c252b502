"""This process's gateway."""

import asyncio

from django.conf import settings

from accounts.database import missing_migration, run_query
from llmflow import config
from proxy.gateway import Gateway

running: Gateway | None = None
_starting = asyncio.Lock()


class NotReady(Exception):
    pass


async def start() -> Gateway:
    global running
    async with _starting:
        if running is None:
            if migration := await run_query(missing_migration):
                raise NotReady(f"the database lacks migration {migration}; run `llmflow migrate`")
            gateway = Gateway(config.current(), settings.DATA_DIR)
            await gateway.start()
            running = gateway
        return running


async def stop() -> None:
    global running
    if running:
        await running.stop()
        running = None


def gateway() -> Gateway:
    """For Django's views. Its state belongs to the event loop, so read it from async code only."""
    if running is None:
        raise RuntimeError("the gateway runs only inside the ASGI application")
    return running
