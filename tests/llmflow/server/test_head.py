import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from twisted.internet.testing import StringTransport
from twisted.web import http

from llmflow.server.head import usual_head

START = b"POST /v1/messages?beta=true HTTP/1.1\r\n"
LENGTH = b"Content-Length: 2\r\n"
SDK = START + b"Host: gateway\r\nConnection: keep-alive\r\nX-Stainless-OS:  Linux \r\n" + LENGTH + b"\r\n"


def read_by_twisted(data):
    seen = []

    class Request(http.Request):
        def requestReceived(self, command, target, version):
            fields = [(name.lower(), *values) for name, values in self.requestHeaders.getAllRawHeaders()]
            seen.append((target, fields, self.content.tell(), self.channel.persistent))

    channel = http.HTTPChannel()
    channel.requestFactory = Request
    channel.makeConnection(StringTransport())
    channel.dataReceived(data)
    return seen


def test_an_sdks_head_is_usual_once_it_is_whole_and_within_the_limit():
    assert usual_head(SDK + b"{}", len(SDK)).size == len(SDK)
    assert usual_head(SDK, len(SDK) - 1) is None
    assert usual_head(SDK[:-1], len(SDK)) is None


@pytest.mark.parametrize(
    "line",
    [
        LENGTH,
        b"Transfer-Encoding: chunked\r\n",
        b"Expect: 100-continue\r\n",
        b"Connection: close\r\n",
        b"X_Forwarded_For: 192.0.2.1\r\n",
        b"Name : value\r\n",
        b" folded\r\n",
        b"Name: one\nOther: two\r\n",
    ],
)
def test_anything_else_is_left_to_twisted(line):
    assert usual_head(START + LENGTH + line + b"\r\n", 1000) is None


@given(
    st.integers(0, len(SDK)), st.integers(0, 2), st.lists(st.sampled_from(b" \t\r\n\0:-_+a0\xff"), max_size=2)
)
@example(0, 0, [])
def test_a_usual_head_means_what_it_would_to_twisted(place, removed, inserted):
    data = SDK[:place] + bytes(inserted) + SDK[place + removed :]
    if head := usual_head(data, 1000):
        length = int(head.content_length)
        assert read_by_twisted(data[: head.size] + bytes(length)) == [
            (head.target, head.fields, length, True)
        ]
