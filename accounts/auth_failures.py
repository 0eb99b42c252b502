"""Limits failed authentications for each client network, on every surface together."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable

from django.dispatch import Signal

from llmflow.core import config
from llmflow.core.addresses import IPAddress

WINDOW_SECONDS = 60
MAX_NETWORKS = 65_536

# Sent with `network=`, so that the other replicas can count it too.
failed = Signal()


class FailureLimit:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # Network -> (when its window ends, failures in it), the oldest window first.
        self._windows: OrderedDict[bytes, tuple[float, int]] = OrderedDict()
        self._lock = threading.Lock()

    def retry_after(self, address: IPAddress | None) -> float:
        """The seconds until this network may try again; zero if it may now."""
        limit = config.current().auth_failures_per_minute
        ends, failures = self._windows.get(_network_of(address), (0.0, 0))
        return max(0.0, ends - self._clock()) if 0 < limit <= failures else 0.0

    def count(self, address: IPAddress | None) -> None:
        network = _network_of(address)
        self.count_network(network)
        failed.send(sender=None, network=network)

    def count_network(self, network: bytes) -> None:
        now = self._clock()
        with self._lock:
            ends, failures = self._windows.get(network, (0.0, 0))
            if ends <= now:
                self._windows.pop(network, None)
                ends, failures = now + WINDOW_SECONDS, 0
            self._windows[network] = (ends, failures + 1)
            if len(self._windows) > MAX_NETWORKS:
                self._windows.popitem(last=False)


def _network_of(address: IPAddress | None) -> bytes:
    """An IPv4 address, or an IPv6 /64, since one host commands a whole /64."""
    return address.packed[:8] if address else b""


limit = FailureLimit()
