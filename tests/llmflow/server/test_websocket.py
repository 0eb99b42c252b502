"""WebSockets, over real sockets."""

import contextlib

import aiohttp
import pytest

from tests.llmflow.server.test_connection import read_to_end, toy_in
from tests.support.processes import wait_until

UPGRADE = b"Host: gateway\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
HANDSHAKE = UPGRADE + b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
# The text "a", under a mask of zeros.
FRAME = b"\x81\x81\0\0\0\0a"


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    with toy_in(tmp_path_factory.mktemp("toy")) as started:
        yield started
    assert "ERROR" not in started.log.read_text()


@pytest.fixture(scope="module")
def hasty_toy(tmp_path_factory):
    with toy_in(tmp_path_factory.mktemp("toy"), timeout="1s") as started:
        yield started
    assert "ERROR" not in started.log.read_text()


@contextlib.asynccontextmanager
async def websocket(toy, path="/"):
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(f"ws://127.0.0.1:{toy.port}{path}") as ws,
    ):
        yield ws


async def test_a_quiet_websocket_outlives_the_deadlines_of_http(hasty_toy):
    async with websocket(hasty_toy, "/quiet") as ws:
        read_to_end(hasty_toy.connect(b"GET /state HTTP/1.1\r\n\r\n"))
        await ws.send_str("still here")
        assert await ws.receive_str(timeout=60) == "still here"
    assert (
        wait_until(lambda: hasty_toy.get().json().get("closed /quiet"), hasty_toy.process, hasty_toy.log)
        == 1000
    )


async def test_a_large_message_ends_the_connection(toy):
    async with websocket(toy) as ws:
        await ws.send_str("a" * 70_000)
        assert (await ws.receive(timeout=60)).type is not aiohttp.WSMsgType.TEXT


def test_a_client_that_never_reads_is_dropped(hasty_toy):
    with hasty_toy.connect(b"GET /flood HTTP/1.1\r\n" + HANDSHAKE + b"\r\n"):
        assert (
            wait_until(
                lambda: hasty_toy.get().json().get("closed /flood"), hasty_toy.process, hasty_toy.log, 20
            )
            == 1006
        )


def test_messages_that_nobody_reads_do_not_pile_up(toy):
    with toy.connect(b"GET /deaf HTTP/1.1\r\n" + HANDSHAKE + b"\r\n") as client:
        assert client.recv(4096).startswith(b"HTTP/1.1 101")
        client.sendall(FRAME * 100)
        with pytest.raises(ConnectionResetError):
            client.recv(4096)


def test_a_client_that_speaks_before_the_handshake_is_answered_is_dropped(toy):
    with pytest.raises(ConnectionResetError):
        read_to_end(toy.connect(b"GET / HTTP/1.1\r\n" + HANDSHAKE + b"\r\n" + FRAME))


@pytest.mark.parametrize(
    ("head", "status"),
    [
        (b"GET / HTTP/1.1\r\n" + UPGRADE, b"400"),
        (b"GET / HTTP/1.1\r\n" + HANDSHAKE + b"Sec-WebSocket-Protocol: \xff\r\n", b"101"),
        (b"POST / HTTP/1.1\r\n" + HANDSHAKE, b"200"),
        (b"GET / HTTP/1.1\r\nUpgrade: h2c\r\n" + HANDSHAKE, b"200"),
    ],
    ids=["no-key", "subprotocol", "post", "second-choice"],
)
def test_an_odd_handshake_is_answered_and_logs_no_error(toy, head, status):
    with toy.connect(head + b"\r\n") as client:
        assert client.recv(4096).split()[1] == status
    toy.get()
    assert "Traceback" not in toy.log.read_text()


async def test_stopping_says_goodbye_and_does_not_wait(tmp_path):
    with toy_in(tmp_path) as toy:
        async with websocket(toy) as ws:
            toy.process.terminate()
            assert (await ws.receive(timeout=60)).data == aiohttp.WSCloseCode.GOING_AWAY
        assert toy.process.wait(20) == 0
