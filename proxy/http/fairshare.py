"""GET /admin/fairshare: who holds, borrows and waits for what, at this moment."""

import math
from dataclasses import dataclass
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
from fairshare.scheduler import Snapshot
from fairshare.snapshot import OrgSnapshot
from proxy import runtime
from proxy.engines.breaker import State
from proxy.scheduling.queue import PoolQueue

Row = dict[str, Any]


class TeamShare(serializers.Serializer[Row]):
    team = serializers.CharField()
    weight = serializers.FloatField()
    inflight = serializers.IntegerField(help_text="Slots held.")
    borrowing = serializers.IntegerField(help_text="Slots held at a borrower's priority.")
    queued = serializers.IntegerField(help_text="Requests waiting.")


class OrgShare(serializers.Serializer[Row]):
    org = serializers.CharField()
    share = serializers.FloatField()
    reserved = serializers.IntegerField(help_text="Slots, of the capacity that is in service.")
    inflight = serializers.IntegerField(help_text="Slots held.")
    borrowing = serializers.IntegerField(help_text="Slots held at a borrower's priority.")
    queued = serializers.IntegerField(help_text="Requests waiting.")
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
    breaker = serializers.ChoiceField([state.value for state in State])
    draining = serializers.BooleanField()
    max_active = serializers.IntegerField(allow_null=True)
    inflight = serializers.IntegerField()


class PoolShare(serializers.Serializer[Row]):
    pool = serializers.CharField()
    capacity = serializers.IntegerField(help_text="Slots, with the servers that are in service.")
    inflight = serializers.IntegerField()
    queued = serializers.IntegerField()
    queued_bytes = serializers.IntegerField()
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
        return Response(FairShareOutput({"data": pools_seen_by(self.actor), "next": None}).data)


@dataclass(frozen=True)
class _Visible:
    # False for someone with roles on teams only: a server's name shows a model that their team may not use.
    servers: bool
    orgs: set[str]
    teams: set[str]


def pools_seen_by(actor: Actor) -> list[Row]:
    """Rows in the form of `PoolShare`. For a view's thread: it fetches the state from the gateway's loop."""
    orgs, teams = (
        set(node.objects.visible_to(actor).values_list("name", flat=True)) for node in (Organisation, Team)
    )
    return async_to_sync(_pools)(_Visible(actor.sees_everything or bool(actor.readable_orgs), orgs, teams))


async def _pools(visible: _Visible) -> list[Row]:
    return [_pool(queue, queue.snapshot(), visible) for queue in runtime.gateway().dispatcher.pools.values()]


def _pool(queue: PoolQueue, snapshot: Snapshot, visible: _Visible) -> Row:
    return {
        "pool": queue.name,
        "capacity": snapshot.capacity,
        "inflight": snapshot.held,
        "queued": snapshot.waiting,
        "queued_bytes": snapshot.waiting_bytes,
        "orgs": [_org(name, org, visible) for name, org in snapshot.orgs.items() if name in visible.orgs],
        "servers": _servers(queue, snapshot) if visible.servers else [],
    }


def _org(name: str, org: OrgSnapshot, visible: _Visible) -> Row:
    return {
        "org": name,
        "share": org.share,
        "reserved": org.reserved,
        "inflight": org.held,
        "borrowing": org.borrowed,
        "queued": org.waiting,
        "usage": org.usage / NANO,
        "level": org.level if math.isfinite(org.level) else None,
        "rank": org.rank,
        "teams": [
            {
                "team": team,
                "weight": state.weight,
                "inflight": state.held,
                "borrowing": state.borrowed,
                "queued": state.waiting,
            }
            for team, state in org.teams.items()
            if team in visible.teams
        ],
    }


def _servers(queue: PoolQueue, snapshot: Snapshot) -> list[Row]:
    return [
        {
            "name": server.name,
            "breaker": server.breaker.state.value,
            "draining": server.draining,
            "max_active": server.max_active,
            "inflight": snapshot.servers[url].held,
        }
        for url, server in queue.servers.items()
    ]
