"""Carries out a file's plan, and audits what it changes."""

import asyncio
import time

from accounts.actor import Actor
from accounts.changes import EVERYTHING, announce
from accounts.models import Team
from accounts.models.names import Declaration, Names
from accounts.services import renames, tree
from accounts.services.base import locked_transaction
from budgets.services import follow_rename
from llmflow.core.config import Config, ConfigError, current
from llmflow.core.db.queries import run_query
from llmflow.core.jobs import Job
from proxy.declared.plan import Plan
from proxy.declared.stored import ACTOR_NAME, SURFACE, Stored
from proxy.declared.values import Values, audit_changes, audit_master_key, master_key_values, values_of

ACTOR = Actor.operator(ACTOR_NAME, SURFACE)
MASTER_KEY_SECONDS = 10
# A rename takes some milliseconds, and every other writer waits for the transaction that it is in.
RENAMES_AT_ONCE = 50
PAUSE_SECONDS = 0.15


def apply(config: Config) -> Names:
    """Raises `ConfigError`. Replicas take turns, so the first makes each change and the others find none."""
    values = values_of(config)
    while not _apply_next(config, values):
        time.sleep(PAUSE_SECONDS)
    return Names.load()


@locked_transaction()
def _apply_next(config: Config, values: Values) -> bool:
    """Plans from what is stored now, so it goes on from wherever a kill stopped. Says whether all is done."""
    stored = Stored()
    plan = Plan(config, stored)
    if plan.problems:
        raise ConfigError(config.path, plan.problems)
    for name in plan.released:
        renames.release_model_name(ACTOR, name)
    due = [(kind, old, new) for kind, renamed in plan.renames.items() for old, new in renamed.items()]
    for rename in due[:RENAMES_AT_ONCE]:
        renames.rename(ACTOR, *rename)
        follow_rename(ACTOR, *rename)
    if due or plan.released:
        announce(EVERYTHING)
    if len(due) > RENAMES_AT_ONCE:
        return False
    created = tree.create_declared(ACTOR, config, values)
    for team, org in plan.moves.items():
        tree.move_team(ACTOR, Team.objects.get(name=team), org)
    if stored.values != values:
        if stored.values:
            audit_changes(ACTOR, stored.values, values, Names.load(), created)
        Declaration.objects.update_or_create(pk=1, defaults={"values": values})
    return True


class MasterKeyWatch:
    """The master key is read at each use, so one that is replaced acts without a reload."""

    def __init__(self) -> None:
        self._seen: Values | None = None
        self.job = Job("audit-master-key", self.check, MASTER_KEY_SECONDS)

    async def check(self) -> None:
        master_key = await asyncio.to_thread(master_key_values, current())
        # Only what is news to this process, or two replicas with different keys would fill the log.
        if master_key != self._seen:
            await run_query(_note_master_key, master_key)
            self._seen = master_key


@locked_transaction()
def _note_master_key(master_key: Values) -> None:
    if (last := Declaration.objects.first()) and last.values["master_key"] != master_key:
        audit_master_key(ACTOR, last.values["master_key"], master_key)
        last.values["master_key"] = master_key
        last.save()
