"""GET /admin/servers: each server's state, lease, load, cache hits and last error. Also an admin's drain."""

import contextlib
from collections import Counter
from datetime import UTC, datetime
from typing import NamedTuple

from asgiref.sync import async_to_sync
from django.http import Http404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from accounts import rights
from accounts.actor import Actor
from accounts.api.base import AdminView, Input
from accounts.models import Names
from budgets.reports.last_minutes import MINUTES, last_minutes
from llmflow.core.db.queries import DatabaseUnavailable
from proxy import runtime
from proxy.engines import drains
from proxy.engines.catalogue import DrainCause, ServerEntry
from proxy.engines.servers import Server
from proxy.http import replicas
from proxy.http.fairshare import SERVER_STATES, Row, ServerStatus, may_see_servers, status_of


class LeaseOutput(serializers.Serializer[Row]):
    seconds = serializers.FloatField()
    expires_at = serializers.DateTimeField(allow_null=True, help_text="Unless it is renewed.")
    ends_at = serializers.DateTimeField(
        allow_null=True, help_text="When the server has said that it will stop."
    )


class LastErrorOutput(serializers.Serializer[Row]):
    at = serializers.DateTimeField()
    message = serializers.CharField(help_text="The gateway's own words, and never the engine's.")


class ServerOutput(ServerStatus):
    pool = serializers.CharField()
    models = serializers.ListField(child=serializers.CharField())
    base_url = serializers.CharField(allow_null=True, help_text="Null without a role on the whole gateway.")
    engine = serializers.CharField(allow_null=True, help_text="What the server says that it is.")
    version = serializers.CharField(allow_null=True)
    drained_by = serializers.ChoiceField([cause.value for cause in DrainCause], allow_null=True)
    drained_by_admin = serializers.BooleanField(help_text="True also if `drained_by` names another cause.")
    problems = serializers.ListField(
        child=serializers.CharField(), help_text="What is wrong now, for people."
    )
    lease = LeaseOutput(allow_null=True, help_text="Null for a server that the file declares.")
    prompt_tokens = serializers.IntegerField(help_text=f"Of its whole answers in the last {MINUTES} minutes.")
    cached_tokens = serializers.IntegerField(help_text="Those of `prompt_tokens` that it had in its cache.")
    last_error = LastErrorOutput(allow_null=True, help_text="The latest that any replica has seen.")


class ServersOutput(serializers.Serializer[Row]):
    data = ServerOutput(many=True, help_text="Empty for a caller whose only roles are on teams.")  # type: ignore[assignment]
    next = serializers.URLField(allow_null=True, help_text="Always null.")
    missing_replicas = serializers.IntegerField(
        help_text="They did not answer, so their errors are left out."
    )


class Servers(AdminView):
    pagination_class = None

    @extend_schema(summary="List the servers", responses=ServersOutput)
    def get(self, request: Request) -> Response:
        rows, missing = servers_seen_by(self.actor)
        return Response(ServersOutput({"data": rows, "next": None, "missing_replicas": missing}).data)


class ServerDrain(AdminView):
    drained = True

    @extend_schema(
        summary="Give a server no more work, and move its streams", request=None, responses={204: None}
    )
    def post(self, request: Request, name: str) -> Response:
        self.read(Input)
        drain(self.actor, server_to_drain(self.actor, name), self.drained)
        return Response(status=204)


@extend_schema(summary="Lift an admin's drain")
class ServerUndrain(ServerDrain):
    drained = False


class SeenServers(NamedTuple):
    # In the form of `ServerOutput`.
    rows: list[Row]
    missing_replicas: int


def servers_seen_by(actor: Actor) -> SeenServers:
    """For a view's thread. A server's state is as this replica has it."""
    if not may_see_servers(actor):
        return SeenServers([], 0)
    names, prompts, cached = Names.load(), Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for used in last_minutes.read():
        upstream = names.current("model", used.model), used.upstream
        prompts[upstream] += used.prompt_tokens
        cached[upstream] += used.cached_tokens
    errors, missing = replicas.ask_all("errors")
    rows = async_to_sync(_rows)()
    for row in rows:
        row["prompt_tokens"] = sum(prompts[upstream] for upstream in row["upstreams"])
        row["cached_tokens"] = sum(cached[upstream] for upstream in row["upstreams"])
        seen = filter(None, (of_replica.get(row["base_url"]) for of_replica in errors))
        last = max(seen, key=lambda error: error["at"], default=None)
        row["last_error"] = last and last | {"at": datetime.fromtimestamp(last["at"], UTC)}
        # Whoever can reach an engine may be able to pass the gateway by.
        if not actor.sees_everything:
            row["base_url"] = None
    return SeenServers(
        sorted(rows, key=lambda row: (SERVER_STATES.index(row["state"]), row["name"])), missing
    )


def server_to_drain(actor: Actor, name: str) -> ServerEntry:
    rights.require(rights.may_drain_servers(actor), "drain servers")
    for entry in runtime.gateway().catalogue.servers.values():
        if any(name == f"{model.name}/{upstream.name}" for model, upstream in entry.uses):
            return entry
    raise Http404("There is no such server. Its name is that of its model, a slash, and its own.")


def drain(actor: Actor, server: ServerEntry, drained: bool) -> None:
    """It holds on this replica by the time that this returns. The others follow by themselves."""
    drains.set_drained(actor, server, drained)
    # The drain is stored, so the roster's own job will read it if this cannot.
    with contextlib.suppress(DatabaseUnavailable):
        async_to_sync(runtime.gateway().roster.refresh)()


async def _rows() -> list[Row]:
    gateway, rows = runtime.gateway(), []
    for queue in gateway.dispatcher.pools.values():
        loads = queue.snapshot().servers
        for url, server in queue.servers.items():
            entry = gateway.catalogue.servers[url]
            rows.append(status_of(server, loads[url]) | _describe(server, entry))
    return rows


def _describe(server: Server, entry: ServerEntry) -> Row:
    joined, expires_at = entry.joined, runtime.gateway().roster.expires_at(entry.base_url)
    return {
        "pool": entry.pool,
        "models": [model.name for model, _ in entry.uses],
        "upstreams": [(model.name, upstream.name) for model, upstream in entry.uses],
        "base_url": entry.base_url,
        "engine": server.facts.engine or server.facts.stranger,
        "version": server.facts.version,
        "drained_by": entry.drain_cause,
        "drained_by_admin": entry.is_drained_by_admin,
        "problems": _problems_of(server),
        "lease": joined and {"seconds": joined.lease, "expires_at": expires_at, "ends_at": joined.ends_at},
    }


def _problems_of(server: Server) -> list[str]:
    cause, health = server.breaker.cause, server.health
    problems = [f"{cause.value.capitalize()}."] if cause else []
    if server.is_unproven and not cause:
        problems.append("It has joined, and lists no model yet. It may be loading, or have another key.")
    if health.is_suspect:
        problems.append("New requests avoid it while a probe settles whether it works.")
    if health.missing and not cause:
        problems.append(f"It does not serve {', '.join(sorted(health.missing))}.")
    return [*problems, *server.doubts]
