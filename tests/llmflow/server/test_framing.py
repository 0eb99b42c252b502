"""Where each request begins and ends, for any bytes and however the network cuts them."""

import asyncio
import contextlib

import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.limits import memory
from tests.llmflow.server.wire import Server

POST = b"POST /read HTTP/1.1\r\nhost: a\r\n"
EARLY = b"POST /early HTTP/1.1\r\nhost: a\r\n"
CHUNKED = b"transfer-encoding: chunked\r\n\r\n"
NEXT = b"GET /next HTTP/1.1\r\nhost: a\r\n\r\n"
SAMPLES = [
    NEXT,
    b"\r\n" + NEXT,
    POST + b"content-length: %d\r\n\r\n" % len(NEXT) + NEXT,
    EARLY + b"content-length: %d\r\n\r\n" % len(NEXT) + NEXT,
    POST + b"expect: 100-continue\r\ncontent-length: 2\r\n\r\n{}",
    POST + CHUNKED + b"2;a=b\r\n{}\r\n1\r\n \r\n0\r\ntrailer: 1\r\n\r\n",
    EARLY + CHUNKED + b"2\r\n{}\r\n0\r\n\r\n",
    POST + b"connection: close\r\ncontent-length: 0\r\n\r\n",
    b"POST /read HTTP/1.0\r\ncontent-length: 2\r\n\r\n{}",
]


async def requests_in(pieces):
    """Each request that the application got, with its body unless it answered early, and the statuses."""
    seen = []

    async def application(scope, receive, send):
        body, message = None, {"more_body": scope["path"] != "/early"}
        while message["more_body"]:
            if (message := await receive())["type"] == "http.disconnect":
                return
            body = (body or b"") + message["body"]
        seen.append((scope["method"].encode(), scope["raw_path"], body))
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b""})

    server = Server(application)
    wire = server.connect()
    for piece in pieces:
        wire.send_all(piece)
        await server.settle()
    await server.close()
    assert (memory.account.used, server.connections.account.used) == (0, 0)
    return seen, [status for status in wire.statuses if status != 100]


def requests_by_h11(data):
    """As far as a second parser accepts them."""
    found = []
    with contextlib.suppress(h11.ProtocolError):
        while data:
            parser, body = h11.Connection(h11.SERVER), b""
            parser.receive_data(data.removeprefix(b"\r\n"))
            if not isinstance(request := parser.next_event(), h11.Request):
                break
            while isinstance(event := parser.next_event(), h11.Data):
                body += event.data
            if event is h11.NEED_DATA:
                break
            found.append((request.method, request.target.partition(b"?")[0], body))
            data = parser.trailing_data[0]
    return found


async def check_framing(data, cut):
    whole, statuses = await requests_in([data])
    in_pieces, _ = await requests_in([data[:cut], data[cut:]])
    assert 500 not in statuses
    # Only an early answer depends on timing: it may close the connection, or come before a fault is seen.
    for ours, other in zip(whole, in_pieces, strict=all(body is not None for *_, body in whole + in_pieces)):
        assert ours == other
    for (method, path, body), theirs in zip(whole, requests_by_h11(data), strict=False):
        assert (method, path, theirs[2] if body is None else body) == theirs


@pytest.fixture
def configured(configure):
    configure()


@pytest.mark.usefixtures("configured")
@settings(max_examples=100)
@given(
    samples=st.lists(st.sampled_from(SAMPLES), min_size=1, max_size=3),
    place=st.integers(0, 200),
    removed=st.integers(0, 2),
    inserted=st.lists(st.sampled_from(b" \t\r\n\0:;,-+0a\xff"), max_size=2),
    cut=st.integers(0, 200),
)
def test_requests_are_framed_as_a_second_parser_frames_them(samples, place, removed, inserted, cut):
    data = b"".join(samples)
    asyncio.run(check_framing(data[:place] + bytes(inserted) + data[place + removed :], cut))
