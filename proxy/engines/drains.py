"""A gateway admin's drain of a server. It is stored, so neither a renewal nor a restart undoes it."""

from collections.abc import Collection, Mapping
from datetime import datetime, timedelta

from django.db import transaction
from django.dispatch import Signal
from django.utils import timezone

from accounts import audit, rights
from accounts.actor import Actor
from accounts.services.base import locked_as
from proxy.engines.catalogue import ServerEntry
from proxy.models import Drain

# A drain outlasts its server by so long, in case that returns.
KEPT_FOR = timedelta(hours=1)

# Sent after a join, a leave or a drain has been stored, on the thread that stored it.
servers_changed = Signal()


def announce() -> None:
    transaction.on_commit(lambda: servers_changed.send(sender=None))


def set_drained(actor: Actor, server: ServerEntry, drained: bool) -> None:
    """Undraining lifts only an admin's drain: the file's and the server's own stay."""
    with locked_as(actor) as actor:
        rights.require(rights.may_drain_servers(actor), "drain servers")
        if drained:
            is_changed = Drain.objects.get_or_create(base_url=server.base_url)[1]
        else:
            is_changed = bool(Drain.objects.filter(base_url=server.base_url).delete()[0])
        if is_changed:
            action = "server.drained" if drained else "server.undrained"
            audit.record(actor, action, server.name, after={"base_url": server.base_url})
            announce()


def read() -> dict[str, datetime | None]:
    """Each drained address, with the time since which its server has been missing."""
    return dict(Drain.objects.values_list("base_url", "missing_since"))


def need_tidying(drains: Mapping[str, datetime | None], servers: Collection[str]) -> bool:
    oldest = timezone.now() - KEPT_FOR
    return any(
        since is not None if url in servers else since is None or since < oldest
        for url, since in drains.items()
    )


def tidy(servers: Collection[str]) -> None:
    now, missing = timezone.now(), Drain.objects.exclude(base_url__in=list(servers))
    Drain.objects.filter(base_url__in=list(servers)).update(missing_since=None)
    missing.filter(missing_since=None).update(missing_since=now)
    missing.filter(missing_since__lt=now - KEPT_FOR).delete()
