"""Importing this makes Daphne, and Twisted under it, run on uvloop."""

import asyncio

import uvloop

# Daphne creates its event loop and installs Twisted's reactor as it is imported.
asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())

from daphne.server import Server, reactor  # noqa: E402

__all__ = ["Server", "reactor"]
