"""Which servers and models do not work at this moment, as this process sees them."""

from collections import defaultdict
from typing import NamedTuple

from asgiref.sync import async_to_sync

from proxy import runtime
from proxy.engines.breaker import State


class Availability(NamedTuple):
    servers: int
    # A server on trial is not one of these: it has yet to show that it works.
    working: int


class Outages(NamedTuple):
    # By the model's name.
    models: dict[str, Availability]
    # For each pool that has any, its broken servers, each as its name and the cause.
    broken: dict[str, list[str]]


def outages() -> Outages:
    """For a view's thread: it fetches the state from the gateway's loop."""
    return async_to_sync(_outages)()


async def _outages() -> Outages:
    gateway = runtime.gateway()
    servers, models, broken = gateway.cluster.servers, {}, defaultdict(list)
    for model in gateway.catalogue.models.values():
        own = {servers[upstream.base_url] for upstream in model.upstreams.values()}
        working = sum(
            server.breaker.state is State.CLOSED
            and not (server.draining or server.is_unproven)
            and model.served_name not in server.health.missing
            for server in own
        )
        models[model.name] = Availability(len(own), working)
    for server in servers.values():
        # The cause stays through a trial, until a request has worked.
        if cause := server.breaker.cause:
            broken[server.pool].append(f"{server.name}: {cause.value}")
    return Outages(models, dict(broken))
