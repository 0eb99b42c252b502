"""Child processes on loopback, which end with the test that started them."""

import contextlib
import socket
import subprocess
import time

import httpx

_reserved_ports = []


def free_port():
    """A port that refuses connections until a server listens on it, and that nobody gets by chance.

    It stays bound for the rest of the run, so the kernel gives it neither to an outgoing connection nor
    to another test, even while its server restarts. Servers can bind it too, as they set a reuse option.
    """
    reserved = socket.socket()
    reserved.bind(("127.0.0.1", 0))
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        reserved.setsockopt(socket.SOL_SOCKET, option, 1)
    _reserved_ports.append(reserved)
    return reserved.getsockname()[1]


@contextlib.contextmanager
def running(command, log, **options):
    with log.open("ab") as output:
        process = subprocess.Popen(
            [str(word) for word in command], stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options
        )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(15)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def wait_until(ready, process, log, timeout=90):
    deadline = time.monotonic() + timeout
    while not (result := ready()):
        assert process.poll() is None and time.monotonic() < deadline, f"it did not start:\n{log.read_text()}"
        time.sleep(0.05)
    return result


def answers(url):
    try:
        return httpx.get(url, trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False
