"""Which address a request really came from."""

import ipaddress
from collections.abc import Iterable
from functools import lru_cache
from typing import TypeAlias

from llmflow.core.config.values import Network

IPAddress: TypeAlias = ipaddress.IPv4Address | ipaddress.IPv6Address

MAX_HOPS = 64
MAX_ADDRESS_LENGTH = 45


def client_address(peer: str, forwarded_for: str, trusted_proxies: Iterable[Network]) -> IPAddress | None:
    """Reads X-Forwarded-For from the right, for as long as each hop is a trusted proxy.

    Entries further left could be forged by the client. Reading also stops at one that is not an IP address.
    """
    client = _parse(peer.partition("%")[0])
    if not forwarded_for:
        return client
    for entry in reversed(forwarded_for.rsplit(",", MAX_HOPS)[-MAX_HOPS:]):
        if not is_within(client, trusted_proxies) or len(entry := entry.strip(" \t")) > MAX_ADDRESS_LENGTH:
            break
        if (hop := _parse(entry)) is None:
            break
        client = hop
    return client


def is_within(address: IPAddress | None, networks: Iterable[Network]) -> bool:
    return address is not None and any(address in network for network in networks)


@lru_cache(maxsize=4096)
def _parse(text: str) -> IPAddress | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    if isinstance(address, ipaddress.IPv6Address):
        return None if address.scope_id else address.ipv4_mapped or address
    return address
