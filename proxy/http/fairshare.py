"""GET /admin/fairshare: who holds, borrows and waits for what, at this moment."""

import math
from typing import Any

from asgiref.sync import async_to_sync
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from accounts.actor import Actor
from accounts.api.base import AdminView
from accounts.models import Organisation, Team
from budgets.money import NANO
from fairshare.servers import ServerState
from fairshare.snapshot import OrgSnapshot, ServerSnapshot, Snapshot
from proxy import runtime
from proxy.engines.breaker import State
from proxy.engines.servers import Server
from proxy.scheduling.queue import PoolQueue

Row = dict[str, Any]

# Those that need attention come first.
SERVER_STATES = ("down", "starting", "on_trial", "draining", "drained", "in_service")


class SlotCounts(serializers.Serializer[Row]):
    inflight = serializers.IntegerField(source="held", help_text="Slots held.")
    borrowing = serializers.IntegerField(source="borrowed", help_text="Slots held at a borrower's priority.")
    queued = serializers.IntegerField(source="waiting", help_text="Requests waiting.")


class TeamShare(SlotCounts):
    team = serializers.CharField()
    weight = serializers.FloatField()


class OrgShare(SlotCounts):
    org = serializers.CharField()
    share = serializers.FloatField()
    quota = serializers.FloatField(help_text="Its share of the capacity in service, which holds over time.")
    reserved = serializers.IntegerField(help_text="The quota in whole slots.")
    debt = serializers.FloatField(help_text="Slot-seconds that it owes others; negative if it is owed them.")
    paused = serializers.IntegerField(help_text="Those of `queued` whose answer has begun.")
    usage = serializers.FloatField(
        help_text="Decayed GPU-hours; millions of tokens for a model with no price."
    )
    level = serializers.FloatField(
        allow_null=True, help_text="Level fairshare. Above 1 is under-served; null is infinite: no usage yet."
    )
    rank = serializers.IntegerField(help_text="Among borrowers, 0 goes first.")
    teams = TeamShare(many=True, help_text="Those that hold or wait.")


class ServerStatus(serializers.Serializer[Row]):
    name = serializers.CharField(help_text="The first model and upstream that name it.")
    state = serializers.ChoiceField(SERVER_STATES)
    breaker = serializers.ChoiceField([state.value for state in State])
    draining = serializers.BooleanField()
    max_active = serializers.IntegerField(allow_null=True)
    inflight = serializers.IntegerField(source="held")
    capacity = serializers.IntegerField(
        allow_null=True, help_text="What it adds to its pool's: 0 out of service, null if the pool sets one."
    )
    capacity_reason = serializers.CharField(allow_blank=True, help_text="How that was reached, for people.")


class PoolShare(serializers.Serializer[Row]):
    pool = serializers.CharField()
    capacity = serializers.IntegerField(help_text="Slots, with the servers that are in service.")
    inflight = serializers.IntegerField(source="held")
    queued = serializers.IntegerField(source="waiting")
    queued_bytes = serializers.IntegerField(source="waiting_bytes")
    orgs = OrgShare(many=True, help_text="Those in which the caller has a role.")
    servers = ServerStatus(many=True, help_text="Empty for a caller whose only roles are on teams.")


class FairShareOutput(serializers.Serializer[Row]):
    data = PoolShare(many=True)  # type: ignore[assignment]
    next = serializers.URLField(allow_null=True, help_text="Always null.")


class FairShare(AdminView):
    pagination_class = None

    @extend_schema(
        summary="Read each pool's shares and queues", tags=["fairshare"], responses=FairShareOutput
    )
    def get(self, request: Request) -> Response:
        return Response({"data": pools_seen_by(self.actor), "next": None})


def pools_seen_by(actor: Actor) -> list[Row]:
    """Rows in the form of `PoolShare`. For a view's thread: it fetches the state from the gateway's loop."""
    orgs, teams = (
        set(node.objects.visible_to(actor).values_list("name", flat=True)) for node in (Organisation, Team)
    )
    pools = async_to_sync(_pools)()
    for pool in pools:
        visible = ((name, org) for name, org in pool["orgs"].items() if name in orgs)
        pool["orgs"] = [_org(name, org, teams, pool["capacity"]) for name, org in visible]
        if not may_see_servers(actor):
            pool["servers"] = []
    return [PoolShare(pool).data for pool in pools]


def may_see_servers(actor: Actor) -> bool:
    """A server is named after a model, which someone with roles on teams alone may not be allowed."""
    return actor.sees_everything or bool(actor.readable_orgs)


async def _pools() -> list[Row]:
    snapshots = [(queue, queue.snapshot()) for queue in runtime.gateway().dispatcher.pools.values()]
    return [
        vars(state) | {"pool": queue.name, "servers": _servers(queue, state)} for queue, state in snapshots
    ]


def _org(name: str, org: OrgSnapshot, visible_teams: set[str], capacity: int) -> Row:
    teams = [vars(state) | {"team": team} for team, state in org.teams.items() if team in visible_teams]
    level = org.level if math.isfinite(org.level) else None
    quota = round(org.share * capacity, 6)
    return vars(org) | {
        "org": name,
        "quota": quota,
        "usage": org.usage / NANO,
        "level": level,
        "teams": teams,
    }


def _servers(queue: PoolQueue, snapshot: Snapshot) -> list[Row]:
    return [status_of(server, snapshot.servers[url]) for url, server in queue.servers.items()]


def status_of(server: Server, state: ServerSnapshot) -> Row:
    is_out = state.capacity and state.state is ServerState.DOWN
    return vars(state) | {
        "name": server.name,
        "state": _state_of(server, state),
        "breaker": server.breaker.state.value,
        "draining": server.draining,
        "capacity": 0 if is_out else state.capacity,
        "capacity_reason": "it is out of service" if is_out else server.capacity.reason,
    }


def _state_of(server: Server, scheduled: ServerSnapshot) -> str:
    if server.draining:
        # The scheduler's own word, since another replica may not yet have heard of the drain.
        is_idle = scheduled.state == ServerState.DOWN and not (scheduled.held or server.health.running)
        return "drained" if is_idle else "draining"
    working = "starting" if server.is_unproven else "in_service"
    return {State.CLOSED: working, State.TRIAL: "on_trial", State.OPEN: "down"}[server.breaker.state]
