"""Usage and budgets for tests."""

import itertools
import time
from datetime import datetime

from budgets.ledger import Ledger, Record
from llmflow.core.config.schema import Store

_numbers = itertools.count()


def at(text):
    return datetime.fromisoformat(f"{text}+00:00").timestamp()


def record(when=None, **fields):
    """A finished request of team nlp. `when` is a UTC time such as 2026-10-01T08:00."""
    usual = {
        "org": "north",
        "team": "nlp",
        "key": "key-1",
        "endpoint": "chat",
        "model": "chat",
        "pool": "main",
    }
    identity = {"id": f"req_{next(_numbers)}", "finished_at": at(when) if when else time.time()}
    return Record(**identity | usual | fields)


def kill(ledger):
    """Leaves its files as a killed process does: unlocked, and with nothing tidied up."""
    for segment in ledger.spool.segments():
        segment._file.close()


async def replay(folder, batch_size=2):
    ledger = Ledger(folder, Store(batch_size=batch_size))
    ledger.spool.adopt_orphans()
    await ledger.flush()
    ledger.spool.close()


async def put_budget(gateway, max_cost, kind="team", name="nlp", **fields):
    terms = {"kind": kind, "name": name, "period": "month", "max_cost": max_cost, **fields}
    reply = await gateway.admin("PUT", "budgets", terms)
    assert reply.status == 200, reply.body
    return reply.json()
