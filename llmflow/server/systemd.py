"""Tells systemd that `serve` is ready, so that `systemctl start` and any reload wait for that."""

import contextlib
import os
import socket


def report_ready() -> None:
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    # A leading @ names a socket in the abstract namespace.
    address = "\0" + address[1:] if address.startswith("@") else address
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.sendto(b"READY=1", address)
