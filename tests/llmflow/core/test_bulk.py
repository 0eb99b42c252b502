import asyncio
from collections import Counter

from llmflow.core import bulk


async def test_sockets_go_on_in_order_and_few_in_each_round_of_the_loop():
    resumed, round_number = {}, 0
    for socket in range(20):
        bulk.wait_for_turn(lambda socket=socket: resumed.update({socket: round_number}))
    for round_number in range(30):  # noqa: B007
        await asyncio.sleep(0)
    assert list(resumed) == list(range(20))
    assert set(Counter(resumed.values()).values()) == {bulk.SOCKETS_AT_ONCE}
