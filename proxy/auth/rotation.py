"""Rotates the keys that are due. Every replica looks; the service lets one of them have each key."""

import asyncio
import logging

from accounts.actor import Actor
from accounts.services.rotation import due_keys, rotate_if_due
from llmflow.core.config import Config
from llmflow.core.db.queries import DatabaseUnavailable, run_query

logger = logging.getLogger(__name__)

MAX_KEYS_PER_CHECK = 10_000
# Two calls to Vault and two transactions.
DEADLINE_SECONDS = 60


async def keep_rotating(config: Config) -> None:
    while config.key_rotation:
        try:
            await rotate_due_keys()
        except DatabaseUnavailable as error:
            logger.error("cannot rotate keys: %s", error)
        await asyncio.sleep(config.key_rotation.check_interval)


async def rotate_due_keys() -> None:
    """One at a time, so that a slow Vault takes one of the database's threads at most."""
    actor = Actor.operator("rotation schedule", "system")
    for key in await run_query(due_keys, MAX_KEYS_PER_CHECK):
        await run_query(rotate_if_due, actor, key, deadline=DEADLINE_SECONDS)
