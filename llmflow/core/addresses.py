"""Which address a request really came from."""

import ipaddress
import logging
import re
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from typing import NamedTuple, TypeAlias

from llmflow.core.config.values import Network

logger = logging.getLogger(__name__)

IPAddress: TypeAlias = ipaddress.IPv4Address | ipaddress.IPv6Address

MAX_HOPS = 64
MAX_ENTRY_LENGTH = len("[ffff:ffff:ffff:ffff:ffff:ffff:255.255.255.255]:65535")
# Any of these shows that a proxy has passed the request on.
PROXY_HEADERS = ("x-forwarded-for", "x-real-ip", "forwarded", "x-forwarded-proto", "x-forwarded-host", "via")

# Azure's Application Gateway and IIS write the client's port too.
_WITH_PORT = re.compile(r"([0-9.]+):[0-9]{1,5}|\[([^]]*:[^]]*)\](?::[0-9]{1,5})?")
_RAW_PROXY_HEADERS = {name.encode(): name for name in PROXY_HEADERS}


class Sender(NamedTuple):
    """The furthest address to which a request can be traced with certainty."""

    address: IPAddress | None
    # Whether it only passed the request on, for someone whose address is unknown.
    is_proxy: bool

    @property
    def origin(self) -> IPAddress | None:
        """Behind a proxy it is 0.0.0.0 or ::, which matches only a list that lets everyone in."""
        return type(self.address)(0) if self.address and self.is_proxy else self.address


def client_address(
    peer: str, headers: Mapping[str, str], trusted_proxies: Iterable[Network]
) -> IPAddress | None:
    """A proxy elsewhere, such as a campus's, stands for its clients. One on this machine does not."""
    sender = sender_of(peer, headers, trusted_proxies)
    if sender.is_proxy and _is_loopback(sender.address):
        _report_local_proxy()
        return sender.origin
    return sender.address


def sender_of(peer: str, headers: Mapping[str, str], trusted_proxies: Iterable[Network]) -> Sender:
    """Reads X-Forwarded-For from the right, for as long as each hop is a trusted proxy.

    Entries further left could be forged by the client. Reading also stops at one that is not an IP address.
    """
    address = _parse(peer.partition("%")[0])
    if not (forwarded_for := headers.get("x-forwarded-for")):
        return Sender(address, bool(headers) and is_relayed(headers))
    entries = [entry.strip(" \t") for entry in forwarded_for.rsplit(",", MAX_HOPS)]
    for entry in reversed(entries[-MAX_HOPS:]):
        is_believed = is_within(address, trusted_proxies) and len(entry) <= MAX_ENTRY_LENGTH
        if not is_believed or (hop := _parse(entry)) is None:
            return Sender(address, True)
        address = hop
    # A proxy that writes only one of these two headers passes on the client's own X-Forwarded-For.
    real_ip = headers.get("x-real-ip", entry)[: MAX_ENTRY_LENGTH + 1]
    is_contradicted = "forwarded" in headers or _parse(real_ip) != address
    return Sender(address, len(entries) > MAX_HOPS or (is_contradicted and _is_loopback(address)))


def is_relayed(headers: Mapping[str, str]) -> bool:
    return any(name in headers for name in PROXY_HEADERS)


def proxy_headers(asgi_headers: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    found: dict[str, list[bytes]] = {}
    for name, value in asgi_headers:
        if name in _RAW_PROXY_HEADERS:
            found.setdefault(_RAW_PROXY_HEADERS[name], []).append(value)
    return {name: b",".join(values).decode("latin-1") for name, values in found.items()}


def is_within(address: IPAddress | None, networks: Iterable[Network]) -> bool:
    return address is not None and any(address in network for network in networks)


def _is_loopback(address: IPAddress | None) -> bool:
    return address is not None and address.is_loopback


@cache
def _report_local_proxy() -> None:
    """Once for each process."""
    logger.warning(
        "a proxy on this machine passes on requests whose client is unknown, so they match no allowlist; "
        "list it in trusted_proxies, and have it set X-Forwarded-For"
    )


@lru_cache(maxsize=4096)
def _parse(text: str) -> IPAddress | None:
    if match := _WITH_PORT.fullmatch(text):
        text = match[1] or match[2]
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    if isinstance(address, ipaddress.IPv6Address):
        return None if address.scope_id else address.ipv4_mapped or address
    return address
