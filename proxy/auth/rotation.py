"""Rotates the keys that are due. Every replica looks; the service lets one of them have each key."""

from accounts.actor import Actor
from accounts.services.rotation import due_keys, rotate_if_due
from llmflow.core.config import Config
from llmflow.core.db.queries import run_query
from llmflow.core.jobs import Job

MAX_KEYS_PER_CHECK = 10_000
# Two calls to Vault and two transactions.
DEADLINE_SECONDS = 60


def jobs(config: Config) -> list[Job]:
    rotation = config.key_rotation
    return [Job("rotate-keys", rotate_due_keys, rotation.check_interval, at_start=True)] if rotation else []


async def rotate_due_keys() -> None:
    """One at a time, so that a slow Vault takes one of the database's threads at most."""
    actor = Actor.operator("rotation schedule", "system")
    for key in await run_query(due_keys, MAX_KEYS_PER_CHECK):
        await run_query(rotate_if_due, actor, key, deadline=DEADLINE_SECONDS)
