"""Usage and budgets for tests."""

import itertools
import time
from datetime import datetime

from budgets.ledger import Record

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


async def put_budget(gateway, max_cost, kind="team", name="nlp", **fields):
    terms = {"kind": kind, "name": name, "period": "month", "max_cost": max_cost, **fields}
    reply = await gateway.admin("PUT", "budgets", terms)
    assert reply.status == 200, reply.body
    return reply.json()
