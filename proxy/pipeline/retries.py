"""Whether a request is tried again after a server failed it, and how soon."""

import random

from proxy.engines import failures
from proxy.engines.failures import Fault, UpstreamFailure
from proxy.pipeline.blame import Blame
from proxy.pipeline.running import RunningRequest
from proxy.scheduling.tickets import Assignment, TicketHolder

# Before a retry on the same server. Each further delay is twice as long.
FIRST_DELAY_SECONDS = 0.4
MAX_DELAY_SECONDS = 5
# A 500 that took this long has cost work, which would be lost again if the request is its cause.
COSTLY_SECONDS = 1
# An answer that has gone on for so many tokens since it last failed was not the cause of that.
CLEARING_TOKENS = 16
# A line is tried again for as long as its model has no server, even if it is what brought the server down.
MAX_LINE_CRASHES = 2
_NEED_TIME = (Fault.BUSY, Fault.UNAVAILABLE, Fault.REFUSED_CONNECTION, Fault.SLOW_CONNECTION)


class Retries:
    def __init__(self, running: RunningRequest, ticket: TicketHolder) -> None:
        self._running, self._ticket, self._config = running, ticket, running.parts.config
        self.blame = Blame()
        # Otherwise a request that breaks engines could break those of every fallback too.
        self.blame.crashes = running.crashes
        # For an answer that can go on: how far it was at its last failure, since when it has been failing,
        # and how often an engine took it and then failed.
        self._failed_at_token = self._breaks = 0
        self._failing_since: float | None = None

    def note_progress(self, kept_tokens: int) -> None:
        """Call it before each failure of an answer that can go on. A long one may outlast many servers."""
        if kept_tokens > self._failed_at_token:
            self._failing_since = None
        if kept_tokens >= self._failed_at_token + CLEARING_TOKENS:
            self.blame, self._breaks = Blame(), 0
            self._ticket.avoid_none()
            if line := self._running.request.line:
                line.crashes = 0
        self._failed_at_token = kept_tokens

    def note_failure(self, assignment: Assignment, failure: UpstreamFailure) -> None:
        """Raises the request's last error if it seems to be what breaks the engines."""
        self.blame.failed(assignment.server, self._running.prepared.model.served_name, failure)
        self._running.crashes = self.blame.crashes
        self._ticket.avoid(assignment.server)
        if line := self._running.request.line:
            line.crashes += failure.fault is Fault.CUT
        if self.blame.crashes > 1 or (line and line.crashes > MAX_LINE_CRASHES):
            raise failures.crashes_engines() from None

    def may_start_again(self, assignment: Assignment, failure: UpstreamFailure, run_seconds: float) -> bool:
        if self._running.answer_has_begun or self.blame.failures > self._config.retries:
            return False
        if failure.fault is Fault.TIMEOUT and failure.status == 504 and self._is_too_long(assignment):
            return False
        if failure.fault is Fault.ERROR and run_seconds >= COSTLY_SECONDS:
            return len(self.blame.suspected) == 1 and self._ticket.has_other_server()
        return not self._is_futile(failure)

    def may_go_on(self, failure: UpstreamFailure) -> bool:
        """An answer that has begun is worth more patience: it waits `max_pause` for a server to return."""
        now = self._running.parts.clock()
        self._failing_since = now if self._failing_since is None else self._failing_since
        if failure.fault in _NEED_TIME:
            return now - self._failing_since < self._ticket.max_pause
        self._breaks += 1
        return self._breaks <= max(1, self._config.retries) and not self._is_futile(failure)

    def delay_after(self, failure: UpstreamFailure) -> float:
        if self._ticket.has_other_server():
            return 0.0
        # A server that is dying may still accept a connection, and would seem to have been broken twice.
        needs_time = failure.fault in _NEED_TIME or self._running.is_paused
        first = FIRST_DELAY_SECONDS if needs_time else FIRST_DELAY_SECONDS / 10
        # Spread, so that requests that were refused together do not return together.
        growing = first * 2 ** min(self.blame.failures - 1, 10) * random.uniform(1, 1.5)
        return min(max(growing, failure.pause or 0), MAX_DELAY_SECONDS)

    def _is_futile(self, failure: UpstreamFailure) -> bool:
        """Asking the same server again would only double the wait, or bring the same answer."""
        return failure.fault in (Fault.TIMEOUT, Fault.WRONG_MODEL) and not self._ticket.has_other_server()

    def _is_too_long(self, assignment: Assignment) -> bool:
        """Whether a plain request ran out of time on a server that was answering others to the end."""
        lately = min(self._config.limits.upstream_header_timeout / 4, self._config.health.interval)
        return not self._running.prepared.work.stream and assignment.server.health.had_output_within(lately)
