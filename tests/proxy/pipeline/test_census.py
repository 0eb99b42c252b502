"""What looking costs a replica that has thousands of requests open."""

import asyncio
from types import SimpleNamespace

import pytest

from proxy.pipeline import census
from tests.support.clock import Clock
from tests.support.usage import record

OPEN = 3000


@pytest.fixture
def replica(monkeypatch):
    """Its `reads` has an item for each time that a request has been read."""
    monkeypatch.setattr(census, "MAX_REST_SECONDS", 0)
    reads, requests = [], {}
    for number in range(OPEN):
        progress = SimpleNamespace(
            record=record(id=str(number), key=f"key-{number % 1000}"),
            prepared=SimpleNamespace(batch=False),
            bill_so_far=lambda: reads.append(1),
        )
        requests[str(number)] = SimpleNamespace(progress=progress, request=SimpleNamespace(arrived_at=number))
    answer = census.Census(requests, Clock(OPEN)).answerers["list"]
    return SimpleNamespace(reads=reads, requests=requests, look=lambda limit=5: answer({}, None, limit))


async def test_other_work_gets_a_turn_every_few_hundred_requests(replica):
    looking, steps = asyncio.ensure_future(replica.look()), []
    while not looking.done():
        before = len(replica.reads)
        await asyncio.sleep(0)
        steps.append(len(replica.reads) - before)
    assert sum(steps) == OPEN and max(steps) <= census.READ_AT_ONCE


async def test_those_who_ask_together_share_one_census_and_get_bounded_answers(replica):
    answers = await asyncio.gather(*(replica.look() for _ in range(10)))
    assert len(replica.reads) == OPEN
    for answer in answers:
        assert [request.id for request in answer["requests"]] == ["0", "1", "2", "3", "4"]
        assert answer["counts"] == {"waiting": OPEN} and len(answer["senders"]) == census.MAX_ROWS


async def test_whoever_asks_during_a_census_gets_a_later_one(replica):
    first = asyncio.ensure_future(replica.look())
    while not replica.reads:
        await asyncio.sleep(0)
    del replica.requests["0"], replica.requests[str(OPEN - 1)]
    second = await replica.look(1)
    assert (second["requests"][0].id, second["counts"]["waiting"]) == ("1", OPEN - 2)
    assert (await first)["counts"]["waiting"] == OPEN - 1


async def test_an_asker_who_leaves_takes_nobody_elses_answer_with_them(replica):
    leaving, staying = asyncio.ensure_future(replica.look()), asyncio.ensure_future(replica.look())
    await asyncio.sleep(0)
    leaving.cancel()
    assert (await staying)["counts"]["waiting"] == OPEN
