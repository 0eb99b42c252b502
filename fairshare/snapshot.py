"""A pool's state at one moment, for people and for metrics. `waiting` counts requests; the rest, slots."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from fairshare.held_slots import HeldSlots
from fairshare.servers import Servers, ServerState
from fairshare.settings import Settings
from fairshare.shares import Shares
from fairshare.tickets import Dispatch, Ticket, TreePath


@dataclass(frozen=True, kw_only=True)
class TeamSnapshot:
    weight: float
    held: int
    borrowed: int
    waiting: int


@dataclass(frozen=True, kw_only=True)
class OrgSnapshot:
    share: float
    reserved: int
    held: int
    # The held slots that run at a borrower's priority.
    borrowed: int
    waiting: int
    # The expected tokens of the running requests.
    tokens: int
    usage: float
    # Fair Tree's level fairshare. It is infinite for an organisation with a share and no usage.
    level: float
    rank: int
    # Only the teams that hold slots or have waiting requests.
    teams: dict[str, TeamSnapshot]
    # Those of `waiting` whose answer has begun.
    paused: int = 0
    # The slot-seconds that it owes to others; negative if it is owed them.
    debt: float = 0.0


@dataclass(frozen=True, kw_only=True)
class ServerSnapshot:
    state: ServerState
    max_active: int | None
    held: int
    # What it adds while it is in service. None in a pool whose capacity is configured.
    capacity: int | None = None


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    # With the servers that are in service.
    capacity: int
    held: int
    waiting: int
    waiting_bytes: int
    orgs: dict[str, OrgSnapshot]
    servers: dict[str, ServerSnapshot]


def take_snapshot(
    settings: Settings,
    servers: Servers,
    shares: Shares,
    held_slots: HeldSlots,
    running: Collection[Dispatch],
    waiters: Collection[Ticket],
    now: float,
) -> Snapshot:
    waiting = Counter(ticket.paths[1] for ticket in waiters)
    paused = Counter(ticket.org for ticket in waiters if ticket.paused)
    borrowed: Counter[TreePath] = Counter()
    tokens: Counter[str] = Counter()
    for dispatch in running:
        tokens[dispatch.ticket.org] += dispatch.ticket.tokens
        borrowed[dispatch.ticket.paths[1]] += dispatch.slots if dispatch.borrowed else 0
    teams: defaultdict[str, dict[str, TeamSnapshot]] = defaultdict(dict)
    for path in sorted({*waiting, *borrowed}):
        org, team = path
        teams[org][team] = TeamSnapshot(
            weight=settings.weight(team),
            held=held_slots.by_path[path],
            borrowed=borrowed[path],
            waiting=waiting[path],
        )
    levels = dict.fromkeys(teams, 0.0) | shares.levels(now)
    orgs = {
        org: OrgSnapshot(
            share=float(settings.shares.get(org, 0)),
            reserved=shares.reserved.get(org, 0),
            held=held_slots.of(org),
            borrowed=held_slots.of(org) - held_slots.within_share[org],
            waiting=sum(team.waiting for team in teams[org].values()),
            tokens=tokens[org],
            usage=shares.usage.of(org, now),
            level=level,
            rank=shares.rank(org, now),
            teams=teams[org],
            paused=paused[org],
            debt=shares.debts.of(org),
        )
        for org, level in sorted(levels.items())
    }
    return Snapshot(
        capacity=servers.capacity,
        held=sum(held_slots.on_server.values()),
        waiting=len(waiters),
        waiting_bytes=sum(ticket.size for ticket in waiters),
        orgs=orgs,
        servers={
            name: ServerSnapshot(
                state=server.state,
                max_active=server.max_active,
                held=held_slots.on_server[name],
                capacity=settings.server_capacities.get(name),
            )
            for name, server in servers.by_name.items()
        },
    )
