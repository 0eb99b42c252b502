"""What last went wrong at a server, in the gateway's own words, since an engine's may quote a prompt."""

import time
from dataclasses import dataclass, field

from proxy.engines.failures import Fault
from proxy.engines.work_probes import Verdict

OF_REQUESTS = {
    Fault.REFUSED_CONNECTION: "It refused a request's connection.",
    Fault.SLOW_CONNECTION: "It did not accept a request's connection in time.",
    Fault.CUT: "The connection broke during a request.",
    Fault.TIMEOUT: "It was silent for too long during a request.",
    Fault.BUSY: "It was too busy for a request.",
    Fault.UNAVAILABLE: "It was not ready for a request, or refused the gateway's key.",
    Fault.WRONG_MODEL: "It did not have a request's model.",
    Fault.BROKEN_ANSWER: "Its answer to a request was incomplete or unreadable.",
    Fault.ERROR: "It failed a request with an error of its own.",
}
OF_PROBES = {
    Verdict.FAILING: "It failed the gateway's probe.",
    Verdict.NOT_READY: "It was not ready for the gateway's probe.",
    Verdict.SILENT: "It did not answer the gateway's probe.",
    Verdict.WRONG_MODEL: "It did not have the model of the gateway's probe.",
}


@dataclass(frozen=True)
class LastError:
    message: str
    # On the wall clock, so that those of different replicas can be compared.
    at: float = field(default_factory=time.time)
