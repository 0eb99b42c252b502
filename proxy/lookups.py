"""What a key's holder can ask the gateway itself. These GET routes reach no engine."""

from collections.abc import Awaitable, Callable

from accounts.callers import Caller
from proxy import catalogue, standing
from proxy.exchange import Exchange
from proxy.gateway import Gateway

Lookup = Callable[[Gateway, Exchange, Caller], Awaitable[bytes]]


async def _models(gateway: Gateway, exchange: Exchange, caller: Caller) -> bytes:
    return catalogue.describe(exchange.path, caller, exchange.config)


LOOKUPS: dict[str, Lookup] = {catalogue.PATH: _models, standing.PATH: standing.describe}


def lookup_for(path: str) -> Lookup | None:
    # A model's name may itself hold slashes.
    return _models if path.startswith(f"{catalogue.PATH}/") else LOOKUPS.get(path)
