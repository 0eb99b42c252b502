"""Keeps Vault's token alive, for an installation that has no agent to do so."""

import asyncio
import logging
import time

from prometheus_client import Gauge

from llmflow.core import config
from llmflow.core.config import Config, vault
from llmflow.core.config.secrets import SecretError, read_token
from llmflow.core.jobs import Job

logger = logging.getLogger(__name__)

SHORTEST_PAUSE, LONGEST_PAUSE = 1.0, 60.0

_expiry = Gauge("llmflow_vault_token_expiry_time", "When it ends, or 0", multiprocess_mode="livemax")


class TokenRenewal:
    """Runs on every replica, since each may have a token of its own."""

    def __init__(self) -> None:
        self._ends_at, self._is_failing = 0.0, False
        self.job = Job("renew-vault-token", self._run, self._pause, at_start=True)

    def _pause(self) -> float:
        left = self._ends_at - time.time()
        return min(max(left / 3, SHORTEST_PAUSE), LONGEST_PAUSE) if left > 0 else LONGEST_PAUSE

    async def _run(self) -> None:
        if not (active := config.current()).vault:
            return
        try:
            seconds_left = await asyncio.to_thread(_renew, active)
        except (vault.VaultError, SecretError) as error:
            if not self._is_failing:
                logger.warning("Vault's token was not renewed: %s", error)
            self._is_failing = True
        else:
            self._ends_at, self._is_failing = seconds_left and time.time() + seconds_left, False
            _expiry.set(self._ends_at)


def _renew(active: Config) -> int:
    assert active.vault
    token = read_token(active.vault.token_file, active)
    lifetime = vault.look_up_token(active.vault, token)
    return vault.renew_token(active.vault, token) if lifetime.is_renewable else lifetime.seconds_left
