"""What one request's attempts show about the servers that it tried.

An engine may answer a bad request with a 500, a dropped connection or silence. So such a failure counts
against a server only once the same request has worked on another, and no client can open a breaker.
"""

from proxy.scheduling.places import Grant
from proxy.scheduling.servers import Server
from proxy.upstream.failures import UpstreamFailure


class Evidence:
    def __init__(self) -> None:
        self.failures = self.crashes = 0
        self._suspected: set[Server] = set()
        # A request counts against a server once, however often it is retried there.
        self._blamed: set[Server] = set()

    def failed(self, grant: Grant, failure: UpstreamFailure) -> None:
        self.failures += 1
        self.crashes += failure.may_be_crash
        if failure.conclusive:
            self._blame(grant.server)
        else:
            self._suspected.add(grant.server)

    def worked(self, grant: Grant) -> None:
        """The answer has begun, or is complete."""
        grant.server.request_succeeded(was_trial=grant.trial)
        for server in self._suspected:
            if server is not grant.server:
                self._blame(server)

    def _blame(self, server: Server) -> None:
        if server not in self._blamed:
            self._blamed.add(server)
            server.request_failed()
