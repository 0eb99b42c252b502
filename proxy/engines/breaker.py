"""Whether a server may be given work, and if not, why. `health.py` gathers the evidence."""

import enum

from llmflow.core.config.schema import Health


class State(enum.StrEnum):
    CLOSED = "closed"
    OPEN = "open"
    # One request at a time may find out whether the server has recovered.
    TRIAL = "trial"


class Cause(enum.Enum):
    DOWN = "it cannot be reached, or fails its health checks"
    FAILING = "it passes its health checks, and fails requests"
    STALLED = "it passes its health checks, and answers nothing"
    WRONG_MODEL = "it does not serve the model that it is listed for"


class Breaker:
    """Checks and requests are counted apart: an engine that has stalled still passes its health check."""

    def __init__(self, health: Health) -> None:
        self.state = State.CLOSED
        self.cause: Cause | None = None
        self._failed_checks = self._failed_connections = 0
        self._open_until = 0.0
        self.configure(health)

    def configure(self, health: Health) -> None:
        self._threshold, self._cooldown = health.failure_threshold, health.cooldown

    @property
    def awaits_probe(self) -> bool:
        """Whether it opened for a fault that a health check cannot see."""
        return self.cause in (Cause.FAILING, Cause.STALLED)

    @property
    def failed_last_check(self) -> bool:
        return self._failed_checks > 0

    def check_failed(self, *, is_confirmation: bool = False) -> None:
        self._failed_checks += self._threshold if is_confirmation else 1
        # It may be restarting, and is then no longer the server that failed.
        self._open_until = 0.0
        self._open_if_down(self._failed_checks)

    def connection_failed(self) -> None:
        self._failed_connections += 1
        self._open_if_down(self._failed_connections)

    def check_passed(self) -> None:
        self._failed_checks = self._failed_connections = 0
        if self.cause is Cause.DOWN:
            self.close()

    def request_succeeded(self, *, was_trial: bool) -> None:
        self._failed_connections = 0
        # A request that began before the trouble says nothing about the server as it is now.
        if was_trial and self.state is State.TRIAL:
            self.close()

    def open(self, cause: Cause, now: float) -> None:
        self.state, self.cause, self._open_until = State.OPEN, cause, now + self._cooldown

    def try_after_cooldown(self, now: float) -> None:
        """For a server that takes none of the gateway's probes, so that only a request can tell."""
        if self.awaits_probe and now >= self._open_until:
            self.state = State.TRIAL

    def close(self) -> None:
        self.state, self.cause = State.CLOSED, None

    def _open_if_down(self, failures: int) -> None:
        if self.state is State.TRIAL or (self.state is State.CLOSED and failures >= self._threshold):
            self.state, self.cause = State.OPEN, Cause.DOWN
