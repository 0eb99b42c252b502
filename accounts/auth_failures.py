"""Limits each client network's failed authentications, counting all APIs and the console together.

Past the limit, failures get 429 and are checked more cheaply. A valid credential still works.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from cachetools import FIFOCache
from django.dispatch import Signal

from accounts import credentials
from llmflow.core import config
from llmflow.core.addresses import IPAddress

WINDOW_SECONDS = 60
MAX_NETWORKS = 65_536
MAX_WRONG_SECRETS = 20_000

# Sent with `network=` for each failure, so that the other replicas can count it too.
failed = Signal()


@dataclass(slots=True)
class _Window:
    ends_at: float
    failures: int = 0


class FailureLimit:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # Each network's window is changed in place, so that a full cache drops the one that began first.
        self._windows: FIFOCache[bytes, _Window] = FIFOCache(MAX_NETWORKS)
        # When each wrong secret may be counted again, by its network and its hash.
        self._counted: FIFOCache[tuple[bytes, str], float] = FIFOCache(MAX_WRONG_SECRETS)
        self._lock = threading.Lock()

    def retry_after(self, address: IPAddress | None) -> float:
        """The seconds until this network may try again; zero if it may now."""
        limit = config.current().auth_failures_per_minute
        with self._lock:
            window = self._windows.get(network_of(address))
        return max(0.0, window.ends_at - self._clock()) if window and 0 < limit <= window.failures else 0.0

    def count(self, address: IPAddress | None, secret: str | None = None) -> float:
        """Returns the wait, if the network had already failed too often.

        A script that repeats one dead key is not guessing, so each secret counts once in a window.
        """
        if wait := self.retry_after(address):
            return wait
        network = network_of(address)
        if secret is None or self._is_new((network, credentials.digest(secret))):
            self.count_network(network)
            failed.send(sender=None, network=network)
        return 0.0

    def _is_new(self, failure: tuple[bytes, str]) -> bool:
        now = self._clock()
        with self._lock:
            if is_new := self._counted.get(failure, now) <= now:
                self._counted[failure] = now + WINDOW_SECONDS
        return is_new

    def count_network(self, network: bytes) -> None:
        now = self._clock()
        with self._lock:
            window = self._windows.get(network)
            if window is None or window.ends_at <= now:
                window = self._windows[network] = _Window(now + WINDOW_SECONDS)
            window.failures += 1


def network_of(address: IPAddress | None) -> bytes:
    """An IPv4 address, or an IPv6 /64, since one host may use every address of a /64."""
    return address.packed[:8] if address else b""


limit = FailureLimit()
