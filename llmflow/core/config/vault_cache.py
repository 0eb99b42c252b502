"""Keeps what was read from Vault, so that a request seldom waits for it and an event loop never does."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from llmflow.core.config.vault import NotInVault, VaultError

logger = logging.getLogger(__name__)

RETRY_SECONDS = 10


@dataclass
class _Entry:
    value: str | None = None
    problem: str = ""
    # None until the first read.
    fresh_until: float | None = None
    refreshing: threading.Lock = field(default_factory=threading.Lock)


class VaultCache:
    """Holds one entry for each reference in the configuration.

    While Vault fails, the last value stays in use. A secret that Vault reports as missing is dropped.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._entries: dict[Hashable, _Entry] = {}

    def get(self, name: Hashable, fetch: Callable[[], str], ttl: float) -> str:
        entry = self._entries.setdefault(name, _Entry())
        if not self._is_fresh(entry):
            # `serve` reads every secret before it listens, so no first read happens on its loop.
            if entry.fresh_until is not None and _on_event_loop():
                if not entry.refreshing.locked():
                    threading.Thread(target=self._refresh, args=(entry, fetch, ttl), daemon=True).start()
            elif entry.value is None or not entry.refreshing.locked():
                # While Vault is slow, one thread waits for it and the others go on with the last value.
                self._refresh(entry, fetch, ttl)
        if (value := entry.value) is None:
            raise VaultError(entry.problem)
        return value

    def _is_fresh(self, entry: _Entry) -> bool:
        return entry.fresh_until is not None and entry.fresh_until > self._clock()

    def _refresh(self, entry: _Entry, fetch: Callable[[], str], ttl: float) -> None:
        with entry.refreshing:
            if self._is_fresh(entry):
                return
            try:
                entry.value = fetch()
            except VaultError as error:
                entry.problem, ttl = str(error), min(ttl, RETRY_SECONDS)
                if isinstance(error, NotInVault):
                    entry.value = None
                elif entry.value is not None:
                    logger.warning("a secret from Vault stays at its last value: %s", error)
            entry.fresh_until = self._clock() + ttl


def _on_event_loop() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False
