"""PUT and DELETE /admin/servers/{name}, by which a server joins, renews its lease and leaves.

They do not pass through Django, so that no queue of admin work can make a renewal late.
"""

import contextlib
import re
from datetime import datetime, timedelta
from typing import Any

import orjson
from django.utils import timezone

from accounts.actor import Actor
from fairshare.servers import ServerState
from llmflow.core.config.schema import Join, Model
from llmflow.core.db.queries import DatabaseUnavailable
from proxy.engines import leases
from proxy.engines.catalogue import Joined
from proxy.errors import unavailable
from proxy.gateway import Gateway
from proxy.http import join_access, join_fields
from proxy.http.request import AsgiRequest, Scope
from proxy.http.sink import HttpSink

_PATH = re.compile(r"/admin/servers/[^/]+")


def handles(scope: Scope) -> bool:
    return scope["method"] in ("PUT", "DELETE") and bool(_PATH.fullmatch(scope["path"]))


async def answer(gateway: Gateway, request: AsgiRequest, sink: HttpSink) -> None:
    model, rules = await join_access.authenticate(request)
    name, body = request.path.rpartition("/")[2], await request.read_body(join_fields.MAX_BODY_BYTES)
    try:
        if request.method == "PUT":
            server = join_fields.read_server(name, body)
            await sink.respond(*await _put(gateway, request, server, model, rules))
        else:
            await _delete(gateway, request, join_fields.read_name(name), model)
            await sink.respond(204, b"")
    except DatabaseUnavailable:
        reason = "The gateway cannot use its database. It keeps the servers that have joined."
        raise unavailable("database_unavailable", reason) from None


async def _put(
    gateway: Gateway, request: AsgiRequest, server: Joined, model: Model, rules: Join
) -> tuple[int, bytes]:
    roster, now = gateway.roster, timezone.now()
    join_access.check_against_file(server, model, rules, request.config)
    expires_at = now + timedelta(seconds=server.lease)
    if not (is_renewal := await roster.store(leases.renew, server, model, expires_at)):
        if server.ends_at and server.ends_at <= now:
            raise join_fields.wrong("ends_at", "has passed already")
        await roster.end_overdue_leases()
        await join_access.check_address(server, rules, gateway, request)
        await roster.store(leases.admit, _actor(request), server, model, rules, expires_at)
    if not roster.note_renewal(server, expires_at):
        await _follow(gateway)
    return 200 if is_renewal else 201, orjson.dumps(_describe(gateway, server, model, expires_at))


async def _delete(gateway: Gateway, request: AsgiRequest, name: str, model: Model) -> None:
    base_url = join_fields.read_field("base_url", next(iter(request.query("base_url")), None))
    if name in model.upstreams:
        raise leases.taken("name")
    await gateway.roster.store(leases.leave, _actor(request), name, base_url, model)
    await _follow(gateway)


async def _follow(gateway: Gateway) -> None:
    """Before the answer, so that this replica acts on it by then. The change is stored in any case."""
    gateway.roster.tell_others()
    with contextlib.suppress(DatabaseUnavailable):
        await gateway.roster.refresh()


def _describe(gateway: Gateway, server: Joined, model: Model, expires_at: datetime) -> dict[str, Any]:
    entry = gateway.catalogue.servers.get(server.base_url)
    cause, running, is_drained = entry and entry.drain_cause, None, False
    if entry and cause:
        # The scheduler's own word, since another replica may not yet have heard of the drain.
        scheduled = gateway.dispatcher.pools[entry.pool].snapshot().servers[server.base_url]
        running = max(scheduled.held, len(gateway.cluster.servers[server.base_url].health.running))
        is_drained = not running and scheduled.state == ServerState.DOWN
    return {
        "name": server.name,
        "model": model.name,
        "base_url": server.base_url,
        "lease": server.lease,
        "expires_at": expires_at,
        "ends_at": server.ends_at,
        "draining": bool(cause),
        "drain_cause": cause,
        "running": running,
        "drained": is_drained,
    }


def _actor(request: AsgiRequest) -> Actor:
    return Actor.operator(f"join token at {request.client}", "api", request.id)
