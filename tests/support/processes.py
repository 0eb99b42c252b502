"""Child processes on loopback, which end with the test that started them."""

import contextlib
import socket
import subprocess
import time

import httpx


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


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
