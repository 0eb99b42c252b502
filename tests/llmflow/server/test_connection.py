"""Clients that misbehave, over real sockets."""

import contextlib
import json
import os
import signal
import socket
import struct
import sys

import httpx
import pytest

from tests.support.configuration import write_config
from tests.support.processes import answers, free_port, running, wait_until

LIMITS = """
limits {
  max_body_bytes      = 200000
  max_header_bytes    = 32768
  read_header_timeout = "TIMEOUT"
  read_timeout        = "TIMEOUT"
  idle_timeout        = "TIMEOUT"
  write_timeout       = "TIMEOUT"
}
cors { origins = ["https://chat.example"] }
"""
POST = b"POST /v1/chat/completions HTTP/1.1\r\nHost: gateway\r\n"


class Toy:
    def __init__(self, port, process, log):
        self.port, self.process, self.log = port, process, log

    def get(self, path="/state", **options):
        return httpx.get(f"http://127.0.0.1:{self.port}{path}", trust_env=False, timeout=60, **options)

    def connect(self, data=b""):
        client = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        client.sendall(data)
        return client


@contextlib.contextmanager
def toy_in(folder, timeout="10m"):
    port = free_port()
    environment = os.environ | {
        "LLMFLOW_CONFIG": str(write_config(folder, LIMITS.replace("TIMEOUT", timeout)))
    }
    with running(
        [sys.executable, "-m", "tests.llmflow.server.toy", port], folder / "log", env=environment
    ) as process:
        wait_until(lambda: answers(f"http://127.0.0.1:{port}/state"), process, folder / "log")
        yield Toy(port, process, folder / "log")


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    with toy_in(tmp_path_factory.mktemp("toy")) as started:
        yield started


@pytest.fixture(scope="module")
def hasty_toy(tmp_path_factory):
    """Only for tests of the timeouts, which on a busy machine could cut any other test's request short."""
    with toy_in(tmp_path_factory.mktemp("toy"), timeout="1s") as started:
        yield started


def read_to_end(client):
    with client:
        return b"".join(iter(lambda: client.recv(65536), b""))


def refusal(client):
    head, _, body = read_to_end(client).partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)["error"]["code"]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (POST + b"Content-Length: 900000000\r\nExpect: 100-continue\r\n\r\n", (413, "request_too_large")),
        (POST + b"Content-Length: 3000000\r\n\r\n" + bytes(3_000_000), (413, "request_too_large")),
        (
            POST
            + b"Connection: close\r\nTransfer-Encoding: chunked\r\n\r\n"
            + (b"10000\r\n" + bytes(65536) + b"\r\n") * 4
            + b"0\r\n\r\n",
            (413, "request_too_large"),
        ),
        (POST + b"X-Long: " + b"a" * 40_000 + b"\r\n\r\n", (431, "headers_too_large")),
        (POST + (b"X-Many: " + b"a" * 1000 + b"\r\n") * 40 + b"\r\n", (431, "headers_too_large")),
    ],
    ids=["declared", "sent", "chunked", "long-header", "many-headers"],
)
def test_a_request_out_of_bounds_is_refused_and_never_reaches_the_application(toy, data, expected):
    calls = toy.get().json()["calls"]
    assert refusal(toy.connect(data)) == expected
    assert toy.get().json()["calls"] == calls


@pytest.mark.parametrize("data", [POST, POST + b"Content-Length: 100\r\n\r\n{"], ids=["headers", "body"])
def test_a_slow_request_is_refused_and_never_reaches_the_application(hasty_toy, data):
    calls = hasty_toy.get().json()["calls"]
    assert refusal(hasty_toy.connect(data)) == (408, "request_timeout")
    assert hasty_toy.get().json()["calls"] == calls


@pytest.mark.parametrize(
    "data",
    [
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        POST + b"No colon\r\nContent-Length: 2\r\n\r\n{}",
        POST + b" folded\r\n\r\n",
        POST + b"Content-Length: -1\r\n\r\n",
        POST + b"Content-Length: " + b"9" * 5000 + b"\r\n\r\n",
        POST + b"Content-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\n{}",
        POST + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n",
    ],
    ids=["http-2", "header", "folded", "negative-length", "endless-length", "two-lengths", "chunk"],
)
def test_a_malformed_request_is_told_so_and_nothing_after_it_is_served(toy, data):
    calls = toy.get().json()["calls"]
    assert refusal(toy.connect(data + b"GET /next HTTP/1.1\r\n\r\n")) == (400, "invalid_request")
    assert toy.get().json()["calls"] == calls


def test_a_page_on_a_listed_origin_can_read_the_servers_own_refusal(toy):
    def refused(path, origin):
        url, headers = f"http://127.0.0.1:{toy.port}{path}", {"origin": origin}
        response = httpx.post(url, content=bytes(200_001), headers=headers, trust_env=False, timeout=60)
        assert response.status_code == 413
        return response.headers

    headers = refused("/v1/messages", "https://chat.example")
    assert headers["access-control-allow-origin"] == "https://chat.example"
    assert headers["request-id"] == headers["x-request-id"]
    assert "access-control-allow-origin" not in refused("/v1/messages", "https://other.example")
    assert "access-control-allow-origin" not in refused("/admin/keys", "https://chat.example")


def test_trickling_bytes_does_not_extend_the_header_deadline(hasty_toy):
    with hasty_toy.connect(POST + b"X-Slow: ") as client:
        client.settimeout(0.1)
        for _ in range(300):
            client.sendall(b"a")
            with contextlib.suppress(TimeoutError):
                assert client.recv(100).startswith(b"HTTP/1.1 408")
                return
    pytest.fail("the connection outlived its deadline")


def test_headers_beyond_twisteds_own_limit_are_accepted(toy):
    assert toy.get(headers={"x-token": "a" * 20_000}).status_code == 200


def test_silent_and_idle_connections_are_closed(hasty_toy):
    silent, idle = hasty_toy.connect(), hasty_toy.connect(b"GET /state HTTP/1.1\r\n\r\n" * 2)
    assert read_to_end(silent) == b""
    assert read_to_end(idle).count(b"HTTP/1.1 200") == 2


def test_a_client_that_never_reads_holds_the_application_back_and_is_dropped(hasty_toy):
    with hasty_toy.connect(b"GET /flood HTTP/1.1\r\n\r\n"):
        wait_until(lambda: hasty_toy.get().json()["ended"], hasty_toy.process, hasty_toy.log)
    # What the kernel's socket buffers hold, and not the 200 MiB that were on offer.
    assert hasty_toy.get().json()["flooded"] < 32 << 20


def test_a_client_that_never_reads_cannot_fill_memory_with_what_it_sends(hasty_toy):
    sent = 0
    with hasty_toy.connect(b"GET /large HTTP/1.1\r\n\r\n") as client, contextlib.suppress(ConnectionError):
        hasty_toy.get()
        while sent < 64 << 20:
            sent += client.send(bytes(1 << 20))
    assert sent < 32 << 20


def test_a_client_that_never_reads_cannot_fill_memory_with_pipelined_answers(hasty_toy):
    with hasty_toy.connect(b"GET /page HTTP/1.1\r\n\r\n" * 500):
        # By the time that this one is closed, the write deadline has passed too.
        read_to_end(hasty_toy.connect())
        assert 0 < hasty_toy.get().json()["pages"] < 128


def test_a_crash_in_mid_response_breaks_that_connection_and_no_later_one(toy):
    for _ in range(2):
        with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
            toy.get("/crash")
    assert toy.log.read_text().count("RuntimeError: planted") == 2


def test_a_client_cannot_set_the_root_path(toy):
    assert toy.get(headers={"daphne-root-path": "/elsewhere"}).json()["root_path"] == ""


def test_a_broken_form_body_is_left_to_the_application(toy):
    form = b"Content-Type: multipart/form-data\r\nConnection: close\r\nContent-Length: 2\r\n\r\n{}"
    assert read_to_end(toy.connect(POST + form)).startswith(b"HTTP/1.1 200")


def test_a_head_request_gets_no_body_and_the_connection_goes_on(toy):
    client = toy.connect(b"HEAD /state HTTP/1.1\r\n\r\nGET /state HTTP/1.1\r\nConnection: close\r\n\r\n")
    first, second = read_to_end(client).split(b"HTTP/1.1 200")[1:]
    assert first.endswith(b"\r\n\r\n")
    assert b"calls" not in first
    assert second.endswith(b"}\r\n0\r\n\r\n")


def test_an_http_1_0_client_gets_no_chunks(toy):
    assert json.loads(read_to_end(toy.connect(b"GET /state HTTP/1.0\r\n\r\n")).partition(b"\r\n\r\n")[2])


def test_a_header_with_an_underscore_is_dropped(toy):
    assert (
        "x_forwarded_for"
        not in toy.get(headers={"x_forwarded_for": "192.0.2.1", "x-kept": "1"}).json()["headers"]
    )
    assert "x-kept" in toy.get(headers={"x-kept": "1"}).json()["headers"]


def test_a_line_break_in_a_response_header_is_an_error_and_not_a_second_header(toy):
    response = toy.get("/split")
    assert (response.status_code, "forged" in response.headers) == (500, False)


def test_an_answer_larger_than_the_sockets_buffer_arrives_whole_and_in_order(toy):
    assert toy.get("/large").content == b"".join(bytes([number]) * 300_000 for number in range(50))


def test_usual_requests_may_be_pipelined_and_a_body_is_never_read_as_a_head(toy):
    inner = b"POST /echo?inner HTTP/1.1\r\nContent-Length: 1\r\n\r\nx"
    outer = b"POST /echo?outer HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(inner)
    client = toy.connect(outer + inner + outer)
    received = b""
    while not received.endswith(b"0\r\n\r\n"):
        received += client.recv(65536)
    client.sendall(inner + b"GET /state HTTP/1.0\r\n\r\n")
    received += read_to_end(client)
    assert (received.count(b"200 OK"), received.count(b"b'outer'"), received.count(b"b'inner'")) == (3, 2, 0)


def test_a_reset_behind_unread_data_does_not_stop_the_deadlines_of_others(hasty_toy):
    reset = hasty_toy.connect(POST)
    hasty_toy.get()
    hasty_toy.process.send_signal(signal.SIGSTOP)
    reset.sendall(b"X-More: yes\r\n")
    reset.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    reset.close()
    hasty_toy.process.send_signal(signal.SIGCONT)
    assert refusal(hasty_toy.connect(POST)) == (408, "request_timeout")
    assert "Traceback" not in hasty_toy.log.read_text()
