import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from proxy.endpoints.error_formats import OPENAI
from proxy.errors import shutting_down
from proxy.http.sink import PIECE_BYTES, HttpSink


async def test_a_plain_answer_that_is_cut_short_is_not_followed_by_a_second_response():
    writer = Mock(drain=AsyncMock(side_effect=asyncio.CancelledError))
    sink = HttpSink(writer, OPENAI, Mock(id="req_1"))
    with pytest.raises(asyncio.CancelledError):
        await sink.finish(bytes(2 * PIECE_BYTES), streamed=False)
    await sink.fail(shutting_down())
    assert [name for name, _, _ in writer.method_calls] == ["write_head", "write_body", "drain"]
