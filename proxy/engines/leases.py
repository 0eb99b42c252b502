"""Stores the joins, renewals and leaves of servers. All but renewals are audited."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from datetime import datetime

from django.utils import timezone

from accounts import audit
from accounts.actor import Actor
from accounts.services.base import locked_transaction
from llmflow.core.config.schema import Join, Model
from proxy.engines.catalogue import Joined
from proxy.engines.drains import announce
from proxy.errors import ApiError
from proxy.models import Drain, JoinedServer

_GATEWAY = Actor.operator("gateway", "system")


def read() -> dict[Joined, datetime]:
    """Each joined server, oldest first, with the end of its lease."""
    rows = JoinedServer.objects.order_by("pk").values("expires_at", *(field.name for field in fields(Joined)))
    ends = [row.pop("expires_at") for row in rows]
    return {Joined(**row): end for row, end in zip(rows, ends, strict=True)}


def renew(server: Joined, model: Model, expires_at: datetime) -> bool:
    """False if it holds no lease. Only one process can listen at an address, so that shows who is asking."""
    own = JoinedServer.objects.filter(name=server.name, base_url=server.base_url, model__in=_names_of(model))
    return bool(own.update(**asdict(server), expires_at=expires_at))


@locked_transaction()
def admit(actor: Actor, server: Joined, model: Model, rules: Join, expires_at: datetime) -> None:
    if renew(server, model, expires_at):  # The same request, sent twice.
        return
    rows = JoinedServer.objects
    if holder := rows.filter(name=server.name).first():
        raise taken("name", holder.expires_at)
    if holder := rows.filter(base_url=server.base_url).first():
        raise taken("base_url", holder.expires_at)
    if rows.filter(model__in=_names_of(model)).count() >= rules.max_servers:
        message = f"This model has {rules.max_servers} joined servers, which is its join.max_servers."
        raise ApiError(409, "too_many_servers", message)
    row = rows.create(**asdict(server), expires_at=expires_at)
    # A drain was meant for one job. It holds only if this is that job, whose renewal came too late.
    same_job = {"joined_as": server.name, "ends_at": server.ends_at}
    Drain.objects.filter(base_url=server.base_url).exclude(**same_job).delete()
    _record(actor, "server.joined", row)


@locked_transaction()
def leave(actor: Actor, name: str, base_url: str | None, model: Model) -> None:
    """With `base_url`, a job that ends late cannot remove the one that has its name by now."""
    if not (row := JoinedServer.objects.filter(name=name).first()) or base_url not in (None, row.base_url):
        return
    if row.model not in _names_of(model):
        raise ApiError(403, "permission_denied", "This server has joined another model than this token's.")
    row.delete()
    Drain.objects.filter(base_url=row.base_url).delete()
    _record(actor, "server.left", row)


@locked_transaction()
def expire(ends: Mapping[str, datetime]) -> None:
    """Takes each server's name and the end of its lease, so that one which has just renewed is spared."""
    for row in JoinedServer.objects.select_for_update().filter(name__in=ends):
        if row.expires_at == ends[row.name]:
            row.delete()
            Drain.objects.filter(base_url=row.base_url).update(joined_as=row.name, ends_at=row.ends_at)
            _record(_GATEWAY, "server.expired", row)


def taken(field: str, until: datetime | None = None) -> ApiError:
    """`until` is the end of the other server's lease. One that the file declares has none."""
    what = "name" if field == "name" else "address"
    if until is None:
        message = f"A server in the gateway's configuration file has this {what}."
        return ApiError(409, "conflict", message, param=field)
    message = f"Another server has this {what}. It is free once that one leaves, or its lease runs out."
    wait = (until - timezone.now()).total_seconds()
    return ApiError(409, "conflict", message, param=field, retry_after=wait)


def _names_of(model: Model) -> tuple[str, ...]:
    """A row keeps the name that its server uses, which replicas know both before and after a rename."""
    return model.name, *model.aliases


def _record(actor: Actor, action: str, row: JoinedServer) -> None:
    state = {"base_url": row.base_url, "max_active": row.max_active, "ends_at": row.ends_at}
    before, after = (None, state) if action == "server.joined" else (state, None)
    audit.record(actor, action, row, before=before, after=after)
    announce()
