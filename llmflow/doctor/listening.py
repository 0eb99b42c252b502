"""Checks that `serve` could take its address. It binds and never listens."""

import errno
import socket
from collections.abc import Iterator

from llmflow.core.config import Config
from llmflow.doctor.findings import Finding, Verdict


def check_listen(config: Config) -> Iterator[Finding]:
    address = config.listen
    try:
        with socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            finding = Finding(
                Verdict.UNCHECKED, "listen", f"{address} is in use, as it is while `serve` runs"
            )
        elif error.errno == errno.EACCES:
            message = f"this user may not take {address}; give the service that right, or use a higher port"
            finding = Finding(Verdict.WARNING, "listen", message)
        else:
            message = f"cannot take {address}: {error.strerror}; name an address of this machine"
            finding = Finding(Verdict.FAILED, "listen", message)
    else:
        finding = Finding(Verdict.OK, "listen", f"{address} is free")
    yield finding
