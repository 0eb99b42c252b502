"""What the replicas and a pool's scheduler tell each other. See docs/explanation/replicas.md."""

import json
from dataclasses import asdict, replace
from typing import Any

from fairshare.handover import Handover
from fairshare.servers import ServerState
from fairshare.snapshot import OrgSnapshot, ServerSnapshot, Snapshot, TeamSnapshot
from fairshare.tickets import Dispatch, Ticket
from proxy.scheduling.queue import View, Views

# One thing that a replica has to say, whole: a ticket, or its `views` of the servers. It has an `id` and a
# `pool`, and Redis adds `replica` and `at`. A running ticket's has `slots_given`, and later `pausable` and
# `answers`, which counts the calls of `answer_began`, and perhaps `prompt_was_read`.
Entry = dict[str, Any]
# A dispatch, with the `max_active` that Redis is to hold it to.
Slots = dict[str, Any]

_TICKET = (
    "org",
    "team",
    "person",
    "slots",
    "batch",
    "is_line",
    "size",
    "streams",
    "tokens",
    "resumable",
    "prompt_tokens",
    "paused",
    "conversation",
    "engine_slots",
    "cache_scope",
    "computes",
)
_DISPATCH = ("server", "slots", "priority", "borrowed", "trial", "engine_slot", "may_reuse")


def entry_of(ticket: Ticket, waited: float, **more: Any) -> Entry:
    """`waited` is how long this attempt has waited under earlier entries."""
    entry = {name: getattr(ticket, name) for name in (*_TICKET, "attempts", "reclaims", "last_server")}
    return entry | {"paused_ms": round((ticket.paused_seconds + waited * ticket.paused) * 1000)} | more


def ticket_of(entry: Entry) -> Ticket:
    ticket = Ticket(**{name: entry[name] for name in (*_TICKET, "servers", "avoid")})
    ticket.attempts, ticket.reclaims = entry["attempts"], entry["reclaims"]
    ticket.last_server = entry["last_server"]
    ticket.paused_seconds = (entry["paused_ms"] + entry.get("age_ms", 0) * ticket.paused) / 1000
    return ticket


def views_of(entry: Entry) -> Views:
    return {url: View(ServerState(state), *rest) for url, (state, *rest) in entry["views"].items()}


def slots_of(dispatch: Dispatch, max_active: int | None) -> Slots:
    slots = {name: getattr(dispatch, name) for name in _DISPATCH}
    # Whole milliseconds, since the script's JSON would round a fraction.
    waited_for, paused_ms = dispatch.ticket.waited_for, round(dispatch.ticket.paused_seconds * 1000)
    return slots | {"max_active": max_active, "waited_for": waited_for, "paused_ms": paused_ms}


def dispatch_of(ticket: Ticket, slots: Slots) -> Dispatch:
    """Also gives the ticket what the scheduler has learnt of its wait."""
    ticket.waited_for = slots["waited_for"] or ticket.waited_for
    ticket.paused_seconds, ticket.last_server = slots["paused_ms"] / 1000, slots["server"]
    return Dispatch(ticket, **{name: slots[name] for name in _DISPATCH})


def write_report(snapshot: Snapshot, handover: Handover) -> str:
    """As text, since the script's JSON has no infinity."""
    return json.dumps([asdict(snapshot), handover])


def read_report(report: str) -> tuple[Snapshot, Handover]:
    pool, handover = json.loads(report)
    orgs = {
        name: OrgSnapshot(
            **org | {"teams": {team: TeamSnapshot(**row) for team, row in org["teams"].items()}}
        )
        for name, org in pool["orgs"].items()
    }
    servers = {url: ServerSnapshot(**server) for url, server in pool["servers"].items()}
    return replace(Snapshot(**pool), orgs=orgs, servers=servers), Handover(*handover)
