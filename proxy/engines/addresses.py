"""Where a server's URL leads."""

import asyncio
import ipaddress
import socket
from collections.abc import Iterable
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from llmflow.core.addresses import IPAddress, is_within
from llmflow.core.config.values import Network


class Location(NamedTuple):
    host: str
    port: int
    # What comes before the engine's own paths.
    root: str

    @classmethod
    def of(cls, base_url: str) -> Self:
        url = urlsplit(base_url)
        return cls(url.hostname or "", url.port or (443 if url.scheme == "https" else 80), url.path)


def as_address(host: str) -> IPAddress | None:
    """None for a name."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


async def look_up(host: str) -> list[IPAddress]:
    """Raises `OSError` or `UnicodeError`."""
    if address := as_address(host):
        return [address]
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(filter(None, (as_address(str(each[4][0])) for each in found))))


def may_connect(address: IPAddress | None, networks: Iterable[Network]) -> bool:
    """A connection to 0.0.0.0 or :: would go to this machine, which the networks may leave out."""
    return address is not None and not address.is_unspecified and is_within(address, networks)
