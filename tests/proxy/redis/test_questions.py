"""Three replicas' questions to each other, through a real Redis."""

import asyncio

import pytest

from proxy.redis import questions
from proxy.redis.questions import Questions
from tests.support.clock import eventually


@pytest.fixture
async def replicas(join, monkeypatch):
    """Each answers "echo" with its number and the argument, and "owner" only if the number is its own."""
    monkeypatch.setattr(questions, "ANSWER_SECONDS", 60)
    joined = [await join(Questions) for _ in range(3)]
    for number, replica in enumerate(joined):

        async def echo(said, number=number):
            return [number, said]

        async def owner(wanted, number=number):
            return "mine" if wanted == number else None

        replica.answerers |= {"echo": echo, "owner": owner}
    return joined


def silence(join, number):
    del join.clients[number].listeners["question"]


async def test_every_replica_answers_and_nothing_is_changed_on_the_way(replicas):
    said = {"cost": 2**60 + 1, "none": [], "long": "é" * 100_000}
    given, missing = await replicas[1].ask_all("echo", said)
    assert sorted(given) == [[0, said], [1, said], [2, said]] and missing == 0


async def test_a_replica_that_does_not_answer_is_counted_as_missing(replicas, join, monkeypatch):
    await join.clients.pop(1).close()
    silence(join, 1)
    monkeypatch.setattr(questions, "ANSWER_SECONDS", 0.05)
    await join.clients[0].ask("ping")
    join.clients[0].renew()
    await eventually(lambda: join.clients[0].replicas == 2)
    assert await replicas[0].ask_all("echo", "hi") == ([[0, "hi"]], 1)
    assert await replicas[0].ask_whoever_knows("owner", 2) == ([], 1)


async def test_the_one_replica_that_knows_is_heard_without_waiting_for_a_silent_one(replicas, join):
    assert await replicas[0].ask_whoever_knows("owner", 7) == ([], 0)
    silence(join, 2)
    async with asyncio.timeout(30):
        assert (await replicas[0].ask_whoever_knows("owner", 1)).given == ["mine"]


async def test_without_redis_a_replica_answers_for_itself_and_the_others_are_missing(
    replicas, join, redis_server
):
    join.clients[0].renew()
    await eventually(lambda: join.clients[0].replicas == 3)
    redis_server.stop()
    await eventually(join.clients[0].problem)
    assert await replicas[0].ask_all("echo", "hi") == ([[0, "hi"]], 2)


async def test_long_questions_are_bounded_and_a_short_one_passes_them(replicas, join, monkeypatch):
    monkeypatch.setattr(questions, "PLACE_SECONDS", 0.01)
    heard, gate = [], asyncio.Event()

    async def slow():
        heard.append(1)
        await gate.wait()
        return "slow"

    for replica in replicas:
        replica.answerers["slow"] = slow
    asking = asyncio.gather(*(replicas[0].ask_all("slow") for _ in range(questions.MAX_ASKING)))
    await eventually(lambda: len(heard) == 3 * questions.MAX_ASKING)
    join.clients[0].renew()
    await eventually(lambda: join.clients[0].replicas == 3)
    assert await replicas[0].ask_all("echo", "hi") == ([[0, "hi"]], 2)
    assert (await replicas[0].ask_whoever_knows("owner", 2)).given == ["mine"]
    gate.set()
    assert all(answers == (["slow"] * 3, 0) for answers in await asking)
