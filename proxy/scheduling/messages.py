"""What the replicas and a pool's scheduler tell each other. See docs/explanation/replicas.md."""

import json
from dataclasses import asdict, replace
from typing import Any

from fairshare.checkpoint import Checkpoint
from fairshare.servers import ServerState
from fairshare.snapshot import OrgSnapshot, ServerSnapshot, Snapshot, TeamSnapshot
from fairshare.tickets import Dispatch, Ticket
from proxy.scheduling.queue import Views

# One thing that a replica has to say, whole: a ticket, or its `views` of the servers. It has an `id` and a
# `pool`, and Redis adds `replica` and `at`. A running ticket's has `slots_given`, and later `answered`.
Entry = dict[str, Any]
# A dispatch, with the `max_active` that Redis is to hold it to.
Slots = dict[str, Any]

_TICKET = ("org", "team", "person", "slots", "batch", "size", "streams", "tokens")
_DISPATCH = ("server", "slots", "priority", "borrowed", "trial")


def entry_of(ticket: Ticket, **more: Any) -> Entry:
    return {name: getattr(ticket, name) for name in (*_TICKET, "attempts", "reclaims")} | more


def ticket_of(entry: Entry) -> Ticket:
    ticket = Ticket(**{name: entry[name] for name in (*_TICKET, "servers", "avoid")})
    ticket.attempts, ticket.reclaims = entry["attempts"], entry["reclaims"]
    return ticket


def views_of(entry: Entry) -> Views:
    return {url: (ServerState(state), max_active) for url, (state, max_active) in entry["views"].items()}


def slots_of(dispatch: Dispatch, max_active: int | None) -> Slots:
    slots = {name: getattr(dispatch, name) for name in _DISPATCH}
    return slots | {"max_active": max_active, "waited_for": dispatch.ticket.waited_for}


def dispatch_of(ticket: Ticket, slots: Slots) -> Dispatch:
    return Dispatch(ticket, **{name: slots[name] for name in _DISPATCH})


def write_report(snapshot: Snapshot, checkpoint: Checkpoint) -> str:
    """As text, since the script's JSON has no infinity."""
    return json.dumps([asdict(snapshot), checkpoint])


def read_report(report: str) -> tuple[Snapshot, Checkpoint]:
    pool, checkpoint = json.loads(report)
    orgs = {
        name: OrgSnapshot(
            **org | {"teams": {team: TeamSnapshot(**row) for team, row in org["teams"].items()}}
        )
        for name, org in pool["orgs"].items()
    }
    servers = {url: ServerSnapshot(**server) for url, server in pool["servers"].items()}
    return replace(Snapshot(**pool), orgs=orgs, servers=servers), Checkpoint(*checkpoint)
