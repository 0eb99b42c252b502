from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.engines import sse
from proxy.errors import ApiError

LINES = st.binary(min_size=1, max_size=8).map(lambda line: line.translate(bytes.maketrans(b"\r\n", b"rn")))


def read(stream, cuts):
    reader = sse.EventReader()
    edges = [0, *sorted(cut % (len(stream) + 1) for cut in cuts), len(stream)]
    return [event for start, end in pairwise(edges) for event in reader.feed(stream[start:end])]


@given(
    st.lists(st.lists(LINES, min_size=1, max_size=3), max_size=5),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.lists(st.integers(0, 200)),
)
def test_events_come_out_whole_whatever_the_line_ends_and_cuts(events, end, cuts):
    stream = b"".join(end.join(lines) + end * 2 for lines in events) + b"data: unfinished"
    assert read(stream, cuts) == [b"\n".join(lines) for lines in events]


@given(st.lists(st.sampled_from([b"\n", b"\r", b"a"])).map(b"".join), st.lists(st.integers(0, 200)))
def test_cuts_change_nothing_even_in_a_malformed_stream(stream, cuts):
    assert read(stream, cuts) == read(stream, [])


def test_a_spare_blank_line_does_not_hide_the_next_events_name():
    assert read(b"data: 1\n\n\nevent: ping\ndata: 2\n\n", []) == [b"data: 1", b"event: ping\ndata: 2"]


def test_an_event_without_end_is_bounded(monkeypatch):
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 10)
    with pytest.raises(ApiError):
        read(b"data: 0123456789", [4, 8])


def test_data_lines_are_joined_and_comments_have_none():
    assert sse.data_of(b"event: a\ndata: 1\n: note\ndata:2") == b"1\n2"
    assert sse.data_of(b": ping") is None
