"""A gateway admin's drain of a server. It is stored, so neither a renewal nor a restart undoes it."""

from django.db import transaction
from django.dispatch import Signal

from accounts import audit, rights
from accounts.actor import Actor
from accounts.services.base import locked_as
from proxy.engines.catalogue import ServerEntry
from proxy.models import Drain

# Sent after a join, a leave or a drain has been stored, on the thread that stored it.
servers_changed = Signal()


def announce() -> None:
    transaction.on_commit(lambda: servers_changed.send(sender=None))


def set_drained(actor: Actor, server: ServerEntry, drained: bool) -> None:
    """Undraining lifts only an admin's drain: the file's and the server's own stay."""
    with locked_as(actor) as actor:
        rights.require(rights.may_drain_servers(actor), "drain servers")
        if drained:
            joined = server.joined
            known_by = {"joined_as": joined.name, "ends_at": joined.ends_at} if joined else {}
            is_changed = Drain.objects.get_or_create(base_url=server.base_url, defaults=known_by)[1]
        else:
            is_changed = bool(Drain.objects.filter(base_url=server.base_url).delete()[0])
        if is_changed:
            action = "server.drained" if drained else "server.undrained"
            audit.record(actor, action, server.name, after={"base_url": server.base_url})
            announce()
