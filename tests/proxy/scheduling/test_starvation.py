"""A quiet caller behind floods whose answers never end, on a clock that stands still. North owns 3 of 4."""

import pytest

from tests.support.clock import Clock, eventually
from tests.support.configuration import model, pool
from tests.support.simulated import until_probed, words

STREAM, PLAIN = {"stream": True}, {}
RECLAIM_AFTER = 2


class Crowd:
    def __init__(self, gateway, engines, clock):
        self.gateway, self.engines, self.clock = gateway, engines, clock
        self.queue, self.replies = gateway.gateway.dispatcher.pools["main"], []

    async def send(self, team, fields, count=1, user="flood"):
        """From a new person. Returns when each request waits, or has had its first tokens."""
        key = await self.gateway.new_key(team)
        self.replies += [self.gateway.chat(key=key, user=user, **fields) for _ in range(count)]
        await eventually(lambda: self.queue.snapshot().waiting + self.running() >= len(self.replies))

    def running(self, user=None):
        generations = [each for engine in self.engines for each in engine.generations]
        return sum(
            each.generated and not each.ended_at and user in (None, each.body["user"]) for each in generations
        )

    def advance(self, seconds):
        self.clock.advance(seconds)
        self.queue.tick()


@pytest.fixture
def start_crowd(start_gateway, start_simulated):
    async def start(models=("chat",), limit=True):
        slots, clock = 4 // len(models), Clock()
        engines = [await start_simulated(slots=slots, allowance=3) for _ in models]
        upstream = f"max_active = {slots}" if limit else ""
        served = [model(e.url, name=name, upstream=upstream) for e, name in zip(engines, models, strict=True)]
        gateway = await start_gateway(pool(), *served, clock=clock)
        await until_probed(gateway)
        return Crowd(gateway, engines, clock)

    return start


def text_of(reply):
    choices = [choice for event in reply.events[:-1] or [reply.json()] for choice in event["choices"]]
    return "".join(
        (choice.get("delta") or choice.get("message", {})).get("content") or "" for choice in choices
    )


OTHER, FLEX = STREAM | {"model": "other"}, STREAM | {"service_tier": "flex"}
CASES = {
    "an owner": ({}, [("chem", STREAM, 5)], ("nlp", STREAM), RECLAIM_AFTER),
    "an owner, with no max_active": ({"limit": False}, [("chem", STREAM, 5)], ("nlp", STREAM), RECLAIM_AFTER),
    "a sibling that sends n = 2": ({}, [("nlp", STREAM, 6)], ("vision", STREAM | {"n": 2}), RECLAIM_AFTER),
    "a sibling behind plain requests": ({}, [("nlp", PLAIN, 5)], ("vision", PLAIN), RECLAIM_AFTER),
    "a sibling on another model": (
        {"models": ("chat", "other")},
        [("chem", OTHER, 1), ("nlp", OTHER, 2), ("nlp", STREAM, 3)],
        ("vision", OTHER),
        RECLAIM_AFTER,
    ),
    "a teammate": ({}, [("nlp", STREAM, 5)], ("nlp", STREAM), RECLAIM_AFTER),
    "interactive, behind its organisation's batch": ({}, [("nlp", FLEX, 5)], ("vision", STREAM), 0),
    "interactive, behind another's batch": ({}, [("nlp", FLEX, 5)], ("chem", STREAM), 0),
}


@pytest.mark.parametrize(("layout", "floods", "quiet", "seconds"), CASES.values(), ids=CASES)
async def test_a_quiet_caller_starts_in_time_and_every_answer_is_whole(
    start_crowd, layout, floods, quiet, seconds
):
    crowd = await start_crowd(**layout)
    for flood in floods:
        await crowd.send(*flood)
    await crowd.send(*quiet, user="quiet")
    if seconds:
        crowd.advance(seconds - 0.1)
        assert not (crowd.running("quiet") or crowd.gateway.metric("llmflow_reclaims_total"))
        crowd.advance(0.2)
    await eventually(lambda: crowd.running("quiet"))
    for engine in crowd.engines:
        engine.release()
    assert {text_of(await reply) for reply in crowd.replies} == {words(20)}


async def test_a_siblings_embeddings_that_need_every_slot_go_before_the_rest_of_a_flood(start_crowd):
    crowd = await start_crowd()
    (engine,) = crowd.engines
    await crowd.send("nlp", STREAM, 8)
    key = await crowd.gateway.new_key("vision")
    crowd.gateway.post("/v1/embeddings", {"model": "chat", "input": ["word"] * 64}, key=key)
    await eventually(lambda: crowd.queue.snapshot().waiting == 5)
    for generation in engine.generations[:4]:
        generation.release()
    await eventually(lambda: len(engine.received) > 4)
    assert engine.received[4].path == "/v1/embeddings"
