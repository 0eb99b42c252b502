"""Whether a server may be given work, going by its health checks and by how real requests fare."""

import enum

from llmflow.core.config.schema import Health


class State(enum.StrEnum):
    CLOSED = "closed"
    OPEN = "open"
    # One request at a time may find out whether the server has recovered.
    TRIAL = "trial"


class Breaker:
    """Checks and requests are counted apart: an engine that has stalled still passes its health check."""

    def __init__(self, health: Health) -> None:
        self.state = State.CLOSED
        self._failed_checks = self._failed_requests = 0
        self._open_until = 0.0
        self.configure(health)

    def configure(self, health: Health) -> None:
        self._threshold, self._cooldown = health.failure_threshold, health.cooldown

    def check_failed(self) -> None:
        self._failed_checks += 1
        if self._failed_checks >= self._threshold or self.state is State.TRIAL:
            self.state = State.OPEN

    def check_passed(self, now: float) -> None:
        if self.state is State.OPEN and self._failed_checks:
            # An outage that the checks could see is over when they pass. A trial would only keep a
            # restarted engine idle for the length of one answer.
            self.state = State.CLOSED
        elif self.state is State.OPEN and now >= self._open_until:
            self.state = State.TRIAL
        self._failed_checks = 0

    def request_failed(self, now: float) -> None:
        self._failed_requests += 1
        if self.state is State.TRIAL or (
            self.state is State.CLOSED and self._failed_requests >= self._threshold
        ):
            self.state, self._open_until = State.OPEN, now + self._cooldown

    def request_succeeded(self, *, was_trial: bool) -> None:
        # A request that began before the trouble says nothing about the server as it is now.
        if was_trial and self.state is State.TRIAL:
            self.state = State.CLOSED
        if self.state is State.CLOSED:
            self._failed_requests = 0
