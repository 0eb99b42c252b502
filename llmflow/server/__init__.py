"""Daphne, made fit for long streams and for clients that misbehave."""

import asyncio

import uvloop

# Daphne creates its event loop when it is imported, so this has to come first.
asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())

from llmflow.server.daemon import run  # noqa: E402

__all__ = ["run"]
