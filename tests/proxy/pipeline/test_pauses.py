import asyncio
import random

import pytest

from tests.support.clock import Clock, eventually
from tests.support.configuration import model, pool
from tests.support.simulated import dictate, say, tokenize, tool_call, until_probed, words

on_both = pytest.mark.parametrize("kind", ["vllm", "llamacpp"])
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}
WITH_TOOLS = {"tools": [{"type": "function", "function": {"name": "f"}}]}
AWKWARD = "<think>Let me 想 a bit</think>Café 🙂 is\n    vector<function<void ok 你好 end"


class Scene:
    """Servers of one slot each. South's team chem borrows them, and north's nlp owns them."""

    def __init__(self, gateway, engines, clock, borrower):
        self.gateway, self.engines, self.engine = gateway, engines, engines[0]
        self.clock, self.borrower = clock, borrower
        self.queue = gateway.gateway.dispatcher.pools["main"]

    async def borrow(self, tokens=3, path="/v1/chat/completions", **fields):
        """Starts a borrower's request, and returns when so many tokens have reached the gateway."""
        for engine in self.engines:
            engine.allowance = tokens
        body = {"model": "chat"} | ({} if "prompt" in fields else {"messages": say(words(20))}) | fields
        self.reply = self.gateway.post(path, body, key=self.borrower)
        self.engine = await eventually(lambda: next((e for e in self.engines if e.generations), None))
        self.first = await self.engine.generation(0)
        await self.settle()
        return self.reply

    async def settle(self):
        """A round trip to the engine, behind which its earlier events have arrived."""
        await self.gateway.gateway.cluster.servers[self.engine.url].client.ask("/health", None)

    async def reclaim(self, answer="Mine again"):
        """Returns the owner's request, which has the slot and keeps it until it is released."""
        self.engine.allowance = 1
        owner = self.gateway.chat(stream=True, messages=say(answer))
        await eventually(lambda: self.queue.snapshot().waiting)
        self.advance(2)
        await owner.until(tokenize(answer)[0])
        return owner

    def advance(self, seconds):
        self.clock.advance(seconds)
        self.queue.tick()

    async def finish(self):
        for engine in self.engines:
            engine.release()
        await self.reply
        return await self.record_of(self.reply)

    async def record_of(self, reply):
        (record,) = [row for row in await self.gateway.records() if row.id == reply.headers["x-request-id"]]
        return record

    def is_idle(self):
        return (self.queue.snapshot().held, self.queue.snapshot().waiting) == (0, 0)


@pytest.fixture
def start_scene(start_gateway, start_simulated):
    async def start(*kinds, settings="", parts=(), slots=1, fault=None):
        clock, engines = Clock(), [await start_simulated(kind, slots=slots, fault=fault) for kind in kinds]
        served = model(*(engine.url for engine in engines), engine=kinds[0], upstream=f"max_active = {slots}")
        capacity = slots * len(kinds)
        gateway = await start_gateway(pool(capacity=capacity, extra=settings), served, *parts, clock=clock)
        if "pause_streams" not in settings:
            await until_probed(gateway)
        return Scene(gateway, engines, clock, await gateway.new_key("chem"))

    return start


def chunks(reply):
    return [event for event in reply.events if event != "[DONE]" and "choices" in event]


def said(reply, *fields):
    choices = [choice.get("delta", choice) for chunk in chunks(reply) for choice in chunk["choices"]]
    return "".join(choice.get(field) or "" for choice in choices for field in fields or ("content", "text"))


def billed(record):
    return record.prompt_tokens, record.completion_tokens, record.cost


@on_both
async def test_a_paused_stream_is_one_answer_with_one_id_and_the_charge_of_an_unbroken_one(start_scene, kind):
    scene = await start_scene(kind)
    reply = await scene.borrow(**WITH_USAGE)
    await scene.reclaim()
    assert (said(reply), reply.task.done()) == (words(3), False)
    scene.advance(5)
    record = await scene.finish()
    unbroken = await scene.gateway.chat(messages=say(words(20)), **WITH_USAGE)

    assert (said(reply), reply.events[-1], scene.engine.generations[2].resumed_at) == (words(20), "[DONE]", 3)
    assert len({(chunk["id"], chunk["created"]) for chunk in chunks(reply)}) == 1
    assert reply.body.count(b'"role"') == 1
    assert chunks(reply)[-1]["usage"] == chunks(unbroken)[-1]["usage"]
    assert b'token_ids":[' not in reply.body
    assert billed(record) == billed(await scene.record_of(unbroken))
    assert (record.outcome, record.estimated, record.pauses, record.moves) == ("completed", False, 1, 0)
    assert (record.paused_ms, record.queue_ms, record.reclaimed_slot_ms) == (5000, 0, 2000)


@on_both
async def test_a_server_may_die_after_any_token_and_nothing_is_lost_or_repeated(start_scene, kind):
    scene = await start_scene(kind)
    scene.engine.allowance = 0
    for tokens in range(1, len(tokenize(AWKWARD)) + 1):
        number = len(scene.engine.generations)
        reply = scene.gateway.chat(messages=say(AWKWARD), **WITH_USAGE)
        first = await scene.engine.generation(number)
        await first.step(tokens)
        await scene.settle()
        first.die()
        (await scene.engine.generation(number + 1)).release()
        await reply
        thought, content = said(reply, "reasoning", "reasoning_content"), said(reply)
        assert f"<think>{thought}</think>{content}" == AWKWARD
        assert chunks(reply)[-1]["usage"]["completion_tokens"] == len(tokenize(AWKWARD)) + 1


@on_both
async def test_a_text_completion_is_paused_and_keeps_its_limit(start_scene, kind):
    scene = await start_scene(kind)
    reply = await scene.borrow(path="/v1/completions", prompt=dictate(words(20)), max_tokens=8, stream=True)
    await scene.reclaim()
    record = await scene.finish()
    assert (said(reply), chunks(reply)[-1]["choices"][0]["finish_reason"]) == (words(8), "length")
    assert (record.completion_tokens, record.pauses) == (8, 1)


@on_both
async def test_a_plain_borrower_keeps_its_progress(start_scene, kind):
    scene = await start_scene(kind)
    reply = await scene.borrow()
    await scene.reclaim()
    record = await scene.finish()
    assert (reply.json()["object"], reply.json()["usage"]["completion_tokens"]) == ("chat.completion", 21)
    assert reply.json()["choices"][0]["message"]["content"] == words(20)
    assert (scene.engine.generations[2].resumed_at, record.completion_tokens, record.streamed) == (
        3,
        21,
        False,
    )
    assert b'token_ids":[' not in reply.body


async def test_a_plain_request_within_its_share_stays_plain_on_vllm(start_scene):
    scene = await start_scene("vllm")
    await scene.gateway.chat()
    assert not scene.engine.generations[0].body.keys() & {"stream", "return_token_ids"}


async def test_a_plain_request_whose_tool_call_has_begun_starts_again(start_scene):
    scene = await start_scene("llamacpp")
    reply = await scene.borrow(5, messages=say("I will" + tool_call("f", a=1)))
    await scene.reclaim()
    record = await scene.finish()
    message = reply.json()["choices"][0]["message"]
    assert (message["content"], message["tool_calls"][0]["function"]["arguments"]) == ("I will", '{"a": 1}')
    assert (scene.engine.generations[2].resumed_at, record.reclaims, record.pauses) == (0, 1, 0)


@pytest.mark.parametrize(
    ("tokens", "fields", "settings"),
    [
        (5, {"messages": say("I will" + tool_call("f", a=1))}, ""),
        (70, {"messages": say("Look " + "!" * 80)}, ""),
        (3, {"seed": 1}, ""),
        (3, {}, "pause_streams = false"),
    ],
    ids=["in a tool call", "far from a checkpoint", "with a seed", "turned off"],
)
async def test_an_owner_waits_for_a_stream_that_cannot_be_paused(start_scene, tokens, fields, settings):
    scene = await start_scene("vllm", settings=settings)
    reply = await scene.borrow(tokens, stream=True, **fields)
    owner = scene.gateway.chat()
    await eventually(lambda: scene.queue.snapshot().waiting)
    scene.advance(60)
    await scene.settle()
    assert (len(scene.engine.generations), scene.first.ended_at) == (1, None)
    record = await scene.finish()
    assert (reply.events[-1], record.reclaims, (await owner).status) == ("[DONE]", 0, 200)


@on_both
async def test_a_stream_can_be_paused_again_at_the_checkpoint_after_a_long_stretch_with_none(
    start_scene, kind
):
    scene, answer = await start_scene(kind), f"Look {'!' * 70} {words(9)}"
    reply = await scene.borrow(70, stream=True, messages=say(answer))
    await reply.until(b"!", 60)
    await scene.first.step(5)
    await reply.until(b"w2")
    await scene.reclaim()
    record = await scene.finish()
    assert (said(reply), record.pauses, record.completion_tokens) == (answer, 1, len(tokenize(answer)) + 1)


@on_both
async def test_a_tool_call_that_begins_after_a_pause_is_whole(start_scene, kind):
    scene = await start_scene(kind)
    reply = await scene.borrow(2, stream=True, messages=say("I will now" + tool_call("f", a=1)))
    await scene.reclaim()
    await scene.finish()
    calls = [call for chunk in chunks(reply) for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert "".join(call["function"].get("arguments", "") for call in calls) == '{"a": 1}'
    assert said(reply) == "I will now"


@pytest.mark.parametrize(
    ("fault", "fields", "is_resumed"),
    [
        (None, WITH_TOOLS, True),
        ("loses_text_with_tools", {}, True),
        ("loses_text_with_tools", WITH_TOOLS, False),
    ],
)
async def test_tools_rule_out_a_resume_where_the_parser_would_take_text_for_a_call(
    start_scene, fault, fields, is_resumed
):
    scene = await start_scene("vllm", fault=fault)
    await scene.borrow(stream=True, **fields)
    scene.first.die()
    record = await scene.finish()
    assert (len(scene.engine.generations), record.outcome) == (
        (2, "completed") if is_resumed else (1, "partial")
    )


@on_both
async def test_a_client_that_leaves_during_a_pause_pays_for_what_it_received(start_scene, kind):
    scene = await start_scene(kind)
    reply = await scene.borrow(5, stream=True, messages=say("One two three!! four"), logit_bias={"7": 1})
    owner = await scene.reclaim()
    scene.advance(20)
    await reply.disconnect()
    record = await scene.finish()
    assert (said(reply), record.outcome, record.completion_tokens) == ("One two three", "aborted", 3)
    await owner
    assert (scene.is_idle(), len(scene.engine.generations)) == (True, 2)


@pytest.mark.parametrize("stream", [True, False])
async def test_a_key_that_is_revoked_during_a_pause_pays_for_the_answer_so_far(start_scene, stream):
    scene = await start_scene("vllm")
    reply = await scene.borrow(stream=stream)
    owner = await scene.reclaim()
    (key,) = (await scene.gateway.admin("GET", "keys?team=chem")).json()["data"]
    await scene.gateway.admin("DELETE", f"keys/{key['id']}")
    assert (await reply).error["code"] == "invalid_api_key"
    record = await scene.finish()
    await owner
    assert (record.completion_tokens, len(scene.engine.generations), scene.is_idle()) == (3, 2, True)


async def test_a_paused_stream_has_heartbeats(start_scene):
    scene = await start_scene("vllm", parts=['limits { heartbeat = "10ms" }'])
    reply = await scene.borrow(stream=True)
    await scene.reclaim()
    await reply.until(b"keep-alive", reply.body.count(b"keep-alive") + 2)


@pytest.mark.parametrize("in_queue", [True, False])
async def test_a_queued_stream_has_heartbeats_only_if_that_is_set(start_scene, in_queue):
    limits = f'limits {{\nheartbeat = "10ms"\nheartbeat_in_queue = {str(in_queue).lower()}\n}}'
    scene = await start_scene("vllm", parts=[limits])
    running = await scene.borrow(stream=True, seed=1)
    waiter = scene.gateway.chat(stream=True)
    await eventually(lambda: scene.queue.snapshot().waiting)
    await running.until(b"keep-alive", running.body.count(b"keep-alive") + 3)
    scene.advance(121)
    assert ((await waiter).status, waiter.error["code"]) == (200 if in_queue else 503, "queue_timeout")


@on_both
async def test_a_stream_whose_server_is_killed_goes_on_on_another(start_scene, kind):
    scene = await start_scene(kind, kind, parts=["retries = 0"])
    reply = await scene.borrow(stream=True)
    await scene.engine.kill()
    record = await scene.finish()
    assert (said(reply), reply.events[-1]) == (words(20), "[DONE]")
    assert (record.moves, record.reclaims, record.completion_tokens) == (1, 0, 21)


async def test_a_long_stream_outlasts_many_servers(start_scene):
    scene = await start_scene("vllm")
    reply = await scene.borrow(20, stream=True, messages=say(words(110)))
    for number in range(5):
        generation = await scene.engine.generation(number)
        await reply.until(b"w%d" % (20 * number + 20))
        generation.die()
    assert ((await scene.finish()).moves, said(reply)) == (5, words(110))


async def test_a_stream_that_breaks_every_server_at_one_place_gives_up(start_scene):
    scene = await start_scene("vllm")
    reply = await scene.borrow(stream=True)
    scene.engine.allowance = 0
    scene.first.die()
    (await scene.engine.generation(1)).die()
    assert ((await reply).error["code"], said(reply)) == ("upstream_unreachable", words(3))
    record = await scene.record_of(reply)
    assert (record.outcome, record.completion_tokens, scene.is_idle()) == ("partial", 3, True)


async def test_a_stream_waits_for_its_only_server_to_return(start_scene):
    scene = await start_scene("vllm")
    reply = await scene.borrow(stream=True)
    await scene.engine.kill()
    server = scene.gateway.gateway.cluster.servers[scene.engine.url]
    await eventually(lambda: not server.was_reached)
    while server.state != "down":
        await server.check()
    assert (await scene.gateway.chat()).error["code"] == "no_healthy_upstream"
    scene.advance(20)
    await scene.engine.start(scene.engine.port)
    await server.check()
    await scene.finish()
    assert (said(reply), reply.events[-1]) == (words(20), "[DONE]")


async def test_it_waits_no_longer_than_max_pause(start_scene):
    scene = await start_scene("vllm")
    reply = await scene.borrow(stream=True)
    await scene.engine.kill()
    await eventually(lambda: scene.advance(10) or reply.task.done())
    assert reply.error["type"] == "server_error"
    assert ((await scene.record_of(reply)).completion_tokens, scene.is_idle()) == (3, True)


async def test_a_stream_never_goes_on_on_another_engine(start_scene):
    scene = await start_scene("vllm", "llamacpp")
    reply = await scene.borrow(stream=True)
    (other,) = set(scene.engines) - {scene.engine}
    scene.first.die()
    await scene.finish()
    assert (said(reply), other.generations) == (words(20), [])


async def test_a_stream_never_goes_on_on_a_model_that_a_reload_gave_its_name(
    start_scene, start_simulated, configure
):
    scene, other = await start_scene("llamacpp"), await start_simulated("llamacpp", slots=1)
    reply = await scene.borrow(stream=True)
    served = model(other.url, engine="llamacpp").replace("smollm2", "a-larger-one")
    await scene.gateway.gateway.reload(configure(pool(capacity=1), served))
    await until_probed(scene.gateway, "a-larger-one")
    scene.first.die()
    await eventually(lambda: scene.advance(10) or reply.task.done())
    assert (said(reply), reply.error["type"], other.generations) == (words(3), "server_error", [])


@pytest.mark.parametrize("fault", ["ignores_ids", "stays_in_thought", "loses_text"])
async def test_a_resume_that_goes_wrong_ends_in_an_error_and_not_in_a_wrong_answer(start_scene, fault):
    scene = await start_scene("vllm")
    reply = await scene.borrow(6, stream=True, messages=say(f"<think>Hm</think>{words(9)}"))
    scene.engine.fault = fault
    scene.first.die()
    await scene.finish()
    assert (reply.error["code"], said(reply), said(reply, "reasoning")) == (
        "upstream_broken_answer",
        words(3),
        "Hm",
    )


@pytest.mark.parametrize(("other", "moves"), [("vllm", 1), ("llamacpp", 0)])
async def test_a_draining_servers_stream_moves_if_another_can_go_on_with_it(
    start_scene, configure, other, moves
):
    scene = await start_scene("vllm", other)
    reply = await scene.borrow(stream=True)
    served = model(*(engine.url for engine in scene.engines), upstream="max_active = 1")
    url = f'base_url = "{scene.engine.url}"'
    await scene.gateway.gateway.reload(
        configure(pool(capacity=2), served.replace(url, f"{url}\ndrain = true"))
    )
    await scene.settle()
    record = await scene.finish()
    assert (said(reply), record.moves, record.reclaims) == (words(20), moves, 0)


async def test_a_paused_stream_keeps_its_price_and_salt_through_a_reload(start_scene, configure):
    scene = await start_scene("vllm")
    await scene.borrow(stream=True)
    await scene.reclaim()
    served = model(scene.engine.url, upstream="max_active = 1", extra="shared_cache = true")
    dearer = served.replace("output_per_mtok = 10", "output_per_mtok = 99")
    await scene.gateway.gateway.reload(configure(pool(capacity=1), dearer))
    record = await scene.finish()
    assert record.cost == record.prompt_tokens * 1000 + 21 * 10_000
    assert scene.engine.generations[2].body["cache_salt"] == scene.first.body["cache_salt"]


async def act_by_chance(scene, chance, replies, answer):
    running = [each for engine in scene.engines for each in engine.generations if not each.ended_at]
    open_replies, action = [reply for reply in replies if not reply.task.done()], chance.random()
    if action < 0.25 and len(open_replies) < 7:
        key = scene.borrower if chance.random() < 0.7 else None
        replies.append(scene.gateway.chat(key=key, messages=say(answer), stream=True))
    elif action < 0.3 and open_replies:
        await chance.choice(open_replies).disconnect()
    elif action < 0.36 and running:
        chance.choice(running).die()
    elif action < 0.6:
        scene.advance(1)
    elif running:
        await chance.choice(running).step(chance.randint(1, 5))


@pytest.mark.parametrize(("kind", "seed"), [("vllm", 1), ("vllm", 2), ("llamacpp", 3)])
async def test_whatever_happens_no_token_is_sent_or_billed_twice_and_no_slot_leaks(start_scene, kind, seed):
    chance, scene, replies = random.Random(seed), await start_scene(kind, kind, slots=2), []
    answer = " ".join(f"w{number}{chance.choice(['', '', '!', ' 🙂', ' <'])}" for number in range(12))
    for engine in scene.engines:
        engine.allowance = 1
    for _ in range(4):
        replies.append(scene.gateway.chat(key=scene.borrower, messages=say(answer), stream=True))
        await replies[-1].until(b"w0")
    replies.append(await scene.reclaim(answer))
    for _ in range(120):
        await act_by_chance(scene, chance, replies, answer)
        await scene.settle()
    for engine in scene.engines:
        engine.release()
    await asyncio.gather(*(reply.task for reply in replies))

    records = {record.id: record for record in await scene.gateway.records()}
    assert (len(records), scene.is_idle()) == (len(replies), True)
    assert any(record.pauses for record in records.values())
    for reply in (reply for reply in replies if said(reply)):
        record, is_whole = records[reply.headers["x-request-id"]], reply.events[-1] == "[DONE]"
        assert said(reply) == answer if is_whole else answer.startswith(said(reply))
        assert record.completion_tokens == len(tokenize(said(reply))) + is_whole
