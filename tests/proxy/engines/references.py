"""Checks our readers of an engine's bytes against others: one written from the SSE standard, and h11."""

import re
from itertools import pairwise
from types import SimpleNamespace

import h11
import orjson

from proxy.endpoints.answers import read_json
from proxy.engines import failures, sse
from proxy.engines.connection import Response


def pieces_of(stream, cuts):
    edges = [0, *sorted(cut % (len(stream) + 1) for cut in cuts), len(stream)]
    return [stream[start:end] for start, end in pairwise(edges) if start < end]


def standard_events(stream):
    """The data of each event, by "Interpreting an event stream" in the HTML standard."""
    *lines, _ = re.split(rb"\r\n|\n|\r", stream.removeprefix(b"\xef\xbb\xbf"))
    data = []
    for line in lines:
        field, _, value = line.partition(b":")
        if not line and data:
            yield b"\n".join(data)
            data = []
        elif field == b"data":
            data.append(value.removeprefix(b" "))


def check_events(stream, cuts):
    reader = sse.EventReader()
    events = [event for piece in pieces_of(stream, cuts) for event in reader.feed(piece)]
    assert events == sse.EventReader().feed(stream)
    assert not any(b"\r" in event or b"\n\n" in event for event in events)
    # The data is JSON, so the space around it means nothing.
    expected = [data.strip() for data in standard_events(stream) if data.strip()]
    assert list(filter(None, map(sse.data_of, events))) == expected


def our_answer(pieces):
    """The status and body, or None if it broke off. And whether the connection would be used again."""
    aborts, reused = [], []
    transport = SimpleNamespace(
        abort=lambda: aborts.append(1), is_closing=lambda: bool(aborts), get_write_buffer_size=lambda: 0
    )
    response = Response(SimpleNamespace(transport=transport), reused.append)
    for piece in pieces:
        if not aborts:
            response.feed(piece)
    if not response.is_complete:
        response.end_of_input(cleanly=True)
    answer = (response.status_code, response._take_unread()) if response.is_complete else None
    response.close()
    return answer, bool(reused)


def h11_answer(stream):
    """The status and body, "cut" or "invalid". And what is left over."""
    client = h11.Connection(h11.CLIENT)
    client.send(h11.Request(method="GET", target="/", headers=[("host", "engine")]))
    client.receive_data(stream)
    status, body, is_closed = 0, b"", False
    try:
        while not isinstance(event := client.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                is_closed = True
                client.receive_data(b"")
            elif isinstance(event, h11.Response):
                status = event.status_code
            elif isinstance(event, h11.Data):
                body += event.data
    except h11.RemoteProtocolError:
        return "cut" if is_closed and status else "invalid", b""
    return (status, body), client.trailing_data[0]


def check_answer(stream, cuts):
    """Where the two differ on what is valid, either may refuse. They may not accept different answers."""
    ours, is_reused = our_answer(pieces_of(stream, cuts))
    assert (ours, is_reused) == our_answer([stream])
    theirs, rest = h11_answer(stream)
    if ours and theirs != "invalid":
        assert ours == theirs
        assert not (is_reused and rest.strip(b"\r\n"))


def check_error(status, body):
    errors = [failures.from_response(status, body)]
    if isinstance(event := read_json(body), dict):
        errors.append(failures.from_error_event(event))
    for error in errors:
        assert 400 <= error.status < 600
        assert len(orjson.dumps([error.message, error.param])) < 20_000
