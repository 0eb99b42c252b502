"""Decides which of a request's failed attempts count against their servers.

An engine may answer a bad request with a 500, a dropped connection or silence. So such a failure counts
against a server only once the same request has worked on another, and no client can open a breaker.
"""

from proxy.engines.failures import UpstreamFailure
from proxy.engines.servers import Server
from proxy.scheduling.tickets import Assignment


class Blame:
    def __init__(self) -> None:
        self.failures = self.crashes = 0
        self._suspected: set[Server] = set()
        # A request counts against a server once, however often it is retried there.
        self._blamed: set[Server] = set()

    def failed(self, assignment: Assignment, failure: UpstreamFailure) -> None:
        self.failures += 1
        self.crashes += failure.may_be_crash
        if failure.conclusive:
            self._blame(assignment.server)
        else:
            self._suspected.add(assignment.server)

    def worked(self, assignment: Assignment) -> None:
        """The answer has begun, or is complete."""
        assignment.server.request_succeeded(was_trial=assignment.trial)
        for server in self._suspected:
            if server is not assignment.server:
                self._blame(server)

    def _blame(self, server: Server) -> None:
        if server not in self._blamed:
            self._blamed.add(server)
            server.request_failed()
