"""Whatever bytes an engine sends, and wherever the network cuts them."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from proxy.engines import sse
from tests.proxy.engines.references import check_answer, check_error, check_events, our_answer

BOM = b"\xef\xbb\xbf"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
CUTS = st.lists(st.integers(0, 200), max_size=4)


def made_of(*words):
    return st.lists(st.sampled_from(words), max_size=12).map(b"".join)


@given(made_of(BOM, b"data", b"data: 1", b":", b" ", b"event: a", b"\n", b"\r", b"\r\n", b"\n\n"), CUTS)
@example(BOM + b"data: 1\n\n" + BOM + b"data: 2\n\n", [1, 2])
@example(BOM + b"\ndata: 1\r\r", [3])
@example(b"data: 1\rdata\ndata:2\r\n\r\n", [])
def test_events_are_read_as_the_standard_has_them(stream, cuts):
    check_events(stream, cuts)


def test_a_long_event_in_tiny_pieces_is_kept_as_its_bytes_and_joined_once():
    reader = sse.EventReader()
    reader.feed(b"data: ")
    kept = reader._kept
    assert not any(reader.feed(b"a\r\n") for _ in range(10_000))
    assert (reader._kept is kept, reader.size) == (True, 20_006)
    assert ([len(event) for event in reader.feed(b"\r\n")], reader.size) == ([20_005], 0)


@given(
    made_of(b"HTTP/1.1 100 Continue\r\n\r\n").map(lambda interim: interim[:50]),
    st.sampled_from([b"HTTP/1.1 200 OK\r\n", b"HTTP/1.0 500 No\r\n", b"HTTP/1.1 204\r\n"]),
    made_of(b"Content-Length: 2\r\n", b"Transfer-Encoding: chunked\r\n", b"Connection: close\r\n", b"\r\n"),
    made_of(b"\r\n", b"2\r\nhi\r\n", b"0\r\n", b"X: y\r\n", b"hi"),
    CUTS,
)
def test_an_answer_is_read_as_h11_reads_it_or_refused(interim, status, headers, body, cuts):
    check_answer(interim + status + headers + b"\r\n" + body, cuts)


def test_an_interim_answers_length_is_not_taken_for_the_real_ones():
    interim = b"HTTP/1.1 100 Continue\r\nContent-Length: 0\r\n\r\n"
    assert our_answer([interim + b"HTTP/1.1 200 OK\r\n\r\nhi"]) == ((200, b"hi"), False)


def test_a_header_after_the_last_chunk_is_bounded_too():
    assert our_answer([CHUNKED + b"0\r\nX: ", *[b"a" * 1000] * 100, b"\r\n\r\n"]) == (None, False)


@pytest.mark.parametrize(
    "body",
    [
        rb'{"error": {"code": 400, "message": "half \ud83d", "param": "\ud83d"}}',
        b'{"detail": [{"loc": [' + b"[" * 1000 + b"]" * 1000 + b'], "msg": {}}, 1, null]}',
        b'{"error": {"message": ' + b'{"a":' * 1000 + b"1" + b"}" * 1000 + b"}}",
        b'{"error": {"code": 400, "param": "' + b"a" * 100_000 + b'"}}',
        b"\xff\xfe",
    ],
    ids=["half a pair", "deep field", "deep message", "long field", "not UTF-8"],
)
def test_any_error_can_be_passed_on(body):
    check_error(400, body)
