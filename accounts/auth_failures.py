"""Limits each client network's failed authentications, counting all APIs and the console together."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from cachetools import FIFOCache
from django.dispatch import Signal

from llmflow.core import config
from llmflow.core.addresses import IPAddress

WINDOW_SECONDS = 60
MAX_NETWORKS = 65_536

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
        self._lock = threading.Lock()

    def retry_after(self, address: IPAddress | None) -> float:
        """The seconds until this network may try again; zero if it may now."""
        limit = config.current().auth_failures_per_minute
        with self._lock:
            window = self._windows.get(_network_of(address))
        return max(0.0, window.ends_at - self._clock()) if window and 0 < limit <= window.failures else 0.0

    def count(self, address: IPAddress | None) -> None:
        network = _network_of(address)
        self.count_network(network)
        failed.send(sender=None, network=network)

    def count_network(self, network: bytes) -> None:
        now = self._clock()
        with self._lock:
            window = self._windows.get(network)
            if window is None or window.ends_at <= now:
                window = self._windows[network] = _Window(now + WINDOW_SECONDS)
            window.failures += 1


def _network_of(address: IPAddress | None) -> bytes:
    """An IPv4 address, or an IPv6 /64, since one host may use every address of a /64."""
    return address.packed[:8] if address else b""


limit = FailureLimit()
