import asyncio

import pytest

from proxy.errors import shutting_down
from proxy.exchange import PIECE_BYTES, Exchange


async def test_a_plain_answer_that_is_cut_short_is_not_followed_by_a_second_response(configure):
    sent = []

    async def send(message):
        sent.append(message["type"])
        if message.get("more_body"):
            raise asyncio.CancelledError

    exchange = Exchange({"method": "POST", "path": "/", "headers": []}, None, send, configure(), 0)
    with pytest.raises(asyncio.CancelledError):
        await exchange.respond(200, bytes(2 * PIECE_BYTES))
    await exchange.fail(shutting_down())
    assert sent == ["http.response.start", "http.response.body"]
