"""Tells each server's health how a request's attempts fared there.

An engine may answer a bad request with a 500, a dropped connection or silence. So such a failure points to a
server only once the same request has worked on another.
"""

from proxy.engines.failures import Fault, UpstreamFailure
from proxy.engines.last_error import OF_REQUESTS, LastError
from proxy.engines.servers import Server
from proxy.scheduling.tickets import Assignment


class Blame:
    def __init__(self) -> None:
        self.failures = self.crashes = 0
        # A request counts against a server once, however often it is retried there.
        self._counted: set[Server] = set()
        # Those where the request may itself have caused the failure, with the name of the model on each.
        self.suspected: dict[Server, str] = {}

    def failed(self, server: Server, model: str, failure: UpstreamFailure) -> None:
        server.health.last_error = LastError(OF_REQUESTS[failure.fault])
        self.failures += 1
        self.crashes += failure.fault is Fault.CUT
        if failure.fault is Fault.BUSY or server in self._counted:
            return
        self._counted.add(server)
        if failure.fault in (Fault.REFUSED_CONNECTION, Fault.SLOW_CONNECTION):
            server.health.connection_failed(timed_out=failure.fault is Fault.SLOW_CONNECTION)
        elif failure.fault is Fault.WRONG_MODEL:
            if model not in server.health.missing:
                server.health.start_probe(model)
        elif failure.fault is Fault.UNAVAILABLE:
            server.health.accuse(model)
        else:
            server.health.request_failed(model)
            self.suspected[server] = model

    def worked(self, assignment: Assignment) -> None:
        """The answer has begun, or is complete."""
        assignment.server.health.request_succeeded(was_trial=assignment.trial)
        while self.suspected:
            server, model = self.suspected.popitem()
            if server is not assignment.server:
                server.health.accuse(model)
