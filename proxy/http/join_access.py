"""Who may add a server to a model, and at which address."""

import asyncio
import hmac
import logging

from accounts import auth_failures, credentials
from llmflow.core.addresses import IPAddress, is_within
from llmflow.core.config import Config
from llmflow.core.config.schema import Join, Model
from llmflow.core.config.secret_checks import MIN_KEY_BYTES
from llmflow.core.config.secrets import SecretError, read_token
from proxy.engines import leases
from proxy.engines.addresses import Location, as_address, look_up, may_connect
from proxy.engines.catalogue import Joined
from proxy.errors import ApiError, unavailable
from proxy.gateway import Gateway
from proxy.http.join_fields import wrong
from proxy.http.request import AsgiRequest

logger = logging.getLogger(__name__)

LOOK_UP_SECONDS = 5
# What a server listens on if it listens on every address.
_EVERY = ("0.0.0.0", "::")


async def authenticate(request: AsgiRequest) -> tuple[Model, Join]:
    """The token's model. Its `networks` stand in place of `routes.admin`, which may bar compute nodes."""
    config, client = request.config, request.client
    if not any(model.join and is_within(client, model.join.networks) for model in config.models.values()):
        raise _outside(f"No model has a join block whose networks hold your address, {client}.")
    if not (token := credentials.bearer_token(request.header(b"authorization"))):
        raise ApiError(401, "not_authenticated", "Send the model's join token as Authorization: Bearer.")
    if not ((model := await asyncio.to_thread(_model_of, token, config)) and model.join):
        if wait := auth_failures.limit.count(client, token):
            message = "Too many failed authentications from your network."
            raise ApiError(429, "throttled", message, retry_after=wait)
        raise ApiError(401, "authentication_failed", "This is no model's join token.")
    if not is_within(client, model.join.networks):
        raise _outside(f"Your address, {client}, is outside the model's join.networks.")
    return model, model.join


def check_against_file(server: Joined, model: Model, rules: Join, config: Config) -> None:
    """For a renewal too, since a reload may have changed the answer. It looks up no name."""
    if config.model_names.get(server.model) != model.name:
        message = f'This token is for the model "{model.name}", and no other.'
        raise ApiError(403, "permission_denied", message, param="model")
    if address := as_address(Location.of(server.base_url).host):
        _within([address], rules)
    if server.base_url in config.servers:
        raise leases.taken("base_url")
    if server.name in model.upstreams:
        raise leases.taken("name")


async def check_address(server: Joined, rules: Join, gateway: Gateway, request: AsgiRequest) -> None:
    """For a new server. One address has many spellings, so this goes by where the URL leads."""
    location = Location.of(server.base_url)
    try:
        async with asyncio.timeout(LOOK_UP_SECONDS):
            addresses = _within(await look_up(location.host), rules)
    except TimeoutError:
        raise unavailable("name_lookup_failed", "The host of base_url could not be looked up.") from None
    except (OSError, UnicodeError):
        raise wrong("base_url", "names a host that the gateway cannot find; give its IP address") from None
    if _is_the_gateway(location, addresses, request):
        raise wrong("base_url", "is the gateway's own address; give the engine's")
    for url, other in gateway.cluster.servers.items():
        there = other.client.location
        is_same = (there.port, there.root) == (location.port, location.root)
        if is_same and url != server.base_url and other.client.address in addresses:
            raise leases.taken("base_url", gateway.roster.expires_at(url))


def _model_of(token: str, config: Config) -> Model | None:
    """Reads the tokens at each use, so one that is replaced ends at once."""
    found, has_read_all = None, True
    for model in config.models.values():
        try:
            if model.join and hmac.compare_digest(credentials.digest(token), _digest_of(model.join, config)):
                found = model
        except SecretError as error:
            logger.error("%s", error)
            has_read_all = False
    if not (found or has_read_all):
        raise unavailable("secret_unavailable", "The gateway cannot read one of its secrets.")
    return found


def _digest_of(rules: Join, config: Config) -> str:
    if len(token := read_token(rules.token_file, config)) < MIN_KEY_BYTES:
        raise SecretError(f"{rules.token_file} must hold at least {MIN_KEY_BYTES} bytes")
    return credentials.digest(token)


def _within(addresses: list[IPAddress], rules: Join) -> list[IPAddress]:
    if all(address.is_unspecified for address in addresses):
        raise wrong("base_url", "must be where the gateway can reach the engine, and not 0.0.0.0 or ::")
    if not (allowed := [address for address in addresses if may_connect(address, rules.networks)]):
        raise _outside("The address of base_url is outside the model's join.networks.", "base_url")
    return allowed


def _is_the_gateway(location: Location, addresses: list[IPAddress], request: AsgiRequest) -> bool:
    config = request.config
    if config.public_url and Location.of(config.public_url) == location:
        return True
    own = [config.listen, *filter(None, [request.local_address])]
    return any(
        port == location.port and (as_address(host) == address or (host in _EVERY and address.is_loopback))
        for host, port in own
        for address in addresses
    )


def _outside(message: str, field: str | None = None) -> ApiError:
    return ApiError(403, "network_not_allowed", message, param=field)
