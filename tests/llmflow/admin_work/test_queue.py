import asyncio
import contextlib

import pytest

from llmflow.admin_work import queue as bounds
from llmflow.admin_work.queue import Busy, Party, WorkQueue

ANN, BEN = Party("ann"), Party("ben")


class Requests(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.queue, self.started = WorkQueue(), []

    def open(self, party):
        return self.enter_context(self.queue.open(party))

    async def send(self, party, count=1):
        works = [self.open(party) for _ in range(count)]
        for work in works:
            self.callback(asyncio.create_task(self._run(party, work)).cancel)
        await asyncio.sleep(0)
        return works

    async def _run(self, party, work):
        await work.wait_to_run()
        self.started.append(party)


@pytest.fixture
async def requests():
    with Requests() as made:
        yield made
    assert made.queue.total == WorkQueue().total


async def test_two_people_with_long_queues_leave_room_for_the_others(requests):
    await requests.send(ANN, 60)
    await requests.send(BEN, 60)
    others = [Party(str(number)) for number in range(10)]
    for party in others:
        await requests.send(party)
    assert requests.started == [ANN, ANN, BEN, *others[:3]]


async def test_room_goes_to_each_in_turn(requests, monkeypatch):
    monkeypatch.setattr(bounds, "MAX_RUNNING", 1)
    anns, bens = await requests.send(ANN, 5), await requests.send(BEN, 2)
    for work in (anns[0], bens[0], anns[1]):
        work.pause()
        await asyncio.sleep(0)
    assert requests.started == [ANN, BEN, ANN, BEN]


async def test_strangers_from_many_networks_leave_room_for_people(requests):
    for number in range(bounds.MAX_OPEN_STRANGERS):
        await requests.send(Party(str(number), is_stranger=True))
    await requests.send(ANN, 2)
    assert requests.started[bounds.MAX_RUNNING_STRANGERS :] == [ANN]


async def test_strangers_who_fill_the_queue_cannot_keep_out_a_health_check_from_another_network(requests):
    for number in range(bounds.MAX_OPEN_STRANGERS):
        requests.open(Party(str(number // bounds.MAX_OPEN_EACH), is_stranger=True))
    requests.open(balancer := Party("balancer", is_stranger=True))
    with pytest.raises(Busy):
        requests.open(balancer)


async def test_a_full_queue_still_takes_a_persons_first_request(requests):
    for number in range(bounds.MAX_OPEN):
        requests.open(Party(str(number // bounds.MAX_OPEN_EACH)))
    requests.open(ANN)
    with pytest.raises(Busy):
        requests.open(ANN)


async def test_unread_answers_bound_a_persons_threads(requests):
    for work in await requests.send(ANN, 20):
        work.pause()
        await asyncio.sleep(0)
    assert len(requests.started) == bounds.MAX_BEGUN_EACH


async def test_a_wait_is_bounded(requests, monkeypatch):
    await requests.send(ANN, 2)
    monkeypatch.setattr(bounds, "WAIT_SECONDS", 0)
    with pytest.raises(Busy, match="waited"):
        await requests.open(ANN).wait_to_run()
