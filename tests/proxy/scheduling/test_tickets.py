"""North (nlp and vision) owns three quarters and south (chem) one. A pool of one or two is all north's."""

import asyncio
import random

import pytest

from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.engine import answer, delta, error, in_turn, never, stream, usage
from tests.support.slots import Slots


def told(reply):
    return reply.status, reply.headers["x-llmflow-queue-ms"], reply.headers["x-llmflow-borrowed"]


async def test_an_answer_says_how_long_it_queued_and_whether_it_borrowed(start_cluster):
    cluster = await start_cluster(1)
    owner, waiter = await cluster.run("nlp"), await cluster.enqueue("chem", stream=True)
    cluster.advance(1.5)
    cluster.slots.finish_all()
    assert [told(await owner), told(await waiter)] == [(200, "0", "false"), (200, "1500", "false")]
    assert (await cluster.record_of(waiter)).queue_ms == 1500
    metric = cluster.gateway.metric
    assert metric("llmflow_queue_wait_seconds_sum", org="south") == 1.5
    assert metric("llmflow_time_to_first_token_seconds_sum", org="south") == 1.5
    # A share of less than a slot is earned by waiting. Without that, the slot is borrowed.
    cluster.advance(1)
    borrower = await cluster.run("chem")
    cluster.slots.finish_all()
    assert told(await borrower) == (200, "0", "true")


async def test_a_waiter_whose_client_leaves_is_gone_at_once_and_pays_nothing(start_cluster, engine):
    cluster = await start_cluster(1)
    running, leaving = await cluster.run("nlp"), await cluster.enqueue("nlp")
    assert cluster.gateway.metric("llmflow_queue_depth", org="north") == 1
    await leaving.disconnect()
    assert cluster.gateway.metric("llmflow_queue_depth") == 0
    cluster.slots.finish_all()
    await running
    left, _ = await cluster.gateway.records()
    assert (left.outcome, left.cost, len(engine.received)) == ("aborted", 0, 1)


async def test_a_full_queue_sheds_the_floods_newest_request_and_not_the_newcomer(start_cluster):
    cluster = await start_cluster(1, "queue_size = 2")
    *kept, newest = [await cluster.run("nlp"), await cluster.enqueue("nlp"), await cluster.enqueue("nlp")]
    kept.append(cluster.send("vision"))
    assert ((await newest).status, newest.error["code"], newest.headers["retry-after"]) == (
        429,
        "queue_full",
        "5",
    )
    cluster.slots.finish_all()
    assert [(await reply).status for reply in kept] == [200] * 3
    assert cluster.gateway.metric("llmflow_shed_total", org="north") == 1


async def test_the_queue_is_bounded_in_bytes(start_cluster):
    cluster = await start_cluster(1, "queue_bytes = 1000")
    await cluster.run("nlp", padding="x" * 2000)
    await cluster.enqueue("nlp")
    assert (await cluster.send("nlp", padding="x" * 2000)).status == 429


async def test_a_wait_ends_at_the_timeout_of_its_class(start_cluster):
    cluster = await start_cluster(1)
    await cluster.run("nlp")
    interactive, flex = await cluster.enqueue("nlp"), await cluster.enqueue("nlp", service_tier="flex")
    cluster.advance(120)
    assert ((await interactive).status, interactive.error["code"]) == (503, "queue_timeout")
    assert (interactive.headers["retry-after"], interactive.headers["x-llmflow-queue-ms"]) == ("5", "120000")
    assert cluster.gateway.metric("llmflow_queue_depth") == 1
    cluster.advance(360)
    assert (await flex).status == 503
    assert cluster.gateway.metric("llmflow_queue_timeouts_total") == 2


async def test_flex_goes_after_interactive_requests_and_at_the_batch_priority(start_cluster, engine):
    cluster = await start_cluster(1)
    await cluster.run("nlp")
    await cluster.enqueue("nlp", user="flex", service_tier="flex")
    await cluster.enqueue("nlp", user="interactive")
    assert [await cluster.slots.turn_over() for _ in range(2)] == ["interactive", "flex"]
    assert [received.body["priority"] for received in engine.received] == [0, 0, 1]


async def test_a_client_cannot_raise_its_class(start_gateway, engine):
    gateway = await start_gateway(pool(), model(engine.url, extra='class = "batch"'))
    await gateway.chat(service_tier="priority")
    assert engine.received[0].body["priority"] == 1


async def test_a_reclaimed_borrower_sees_only_delay_and_pays_once(start_cluster, engine):
    cluster = await start_cluster(2, "", "retries = 0")
    borrower, owner = await cluster.run("chem", n=2), await cluster.enqueue("nlp")
    cluster.advance(1.9)
    assert cluster.gateway.metric("llmflow_inflight", org="south") == 2
    cluster.advance(0.1)
    await eventually(lambda: "nlp" in cluster.slots.started and engine.cancelled)
    cluster.advance(5)
    cluster.slots.finish_all()
    assert [told(await owner), told(await borrower)] == [(200, "2000", "false"), (200, "5000", "true")]
    record = await cluster.record_of(borrower)
    assert (record.outcome, record.cost, record.reclaims, record.reclaimed_slot_ms) == (
        "completed",
        40_000,
        1,
        4000,
    )
    assert cluster.gateway.metric("llmflow_reclaims_total", org="south") == 1
    assert cluster.gateway.metric("llmflow_reclaimed_slot_seconds_total") == 4


async def test_a_borrower_that_waits_for_a_probe_is_reclaimed_too(start_cluster, engine):
    engine.pose_as("llamacpp")
    engine.on_probe = never()
    # Otherwise the first health check may take the only slot for the probes.
    cluster = await start_cluster(1, "pause_streams = false")
    borrower = cluster.send("chem", grammar="root ::= <[5]>")
    await eventually(lambda: cluster.queue.snapshot().held)
    await cluster.enqueue("nlp")
    cluster.advance(2)
    await eventually(lambda: cluster.slots.started)
    assert (list(cluster.slots.started), cluster.queue.snapshot().waiting) == (["nlp"], 1)
    await borrower.disconnect()


async def test_a_reclaim_uses_up_no_retry(start_cluster, engine):
    cluster = await start_cluster(1, "", "retries = 1")
    engine.reply = in_turn(never(), answer(), error(500), answer())
    borrower = cluster.send("chem")
    await eventually(lambda: engine.running)
    await cluster.enqueue("nlp")
    cluster.advance(2)
    assert ((await borrower).status, len(engine.received)) == (200, 4)


async def test_a_reclaimed_stream_keeps_its_heartbeat_while_it_waits_again(start_cluster, engine):
    cluster = await start_cluster(1, "", 'limits { heartbeat = "20ms" }')
    engine.reply = in_turn(stream(asyncio.Event()), cluster.slots)
    borrower = cluster.send("chem", stream=True)
    await borrower.until(b"keep-alive")
    await cluster.enqueue("nlp")
    cluster.advance(2)
    await eventually(lambda: cluster.slots.running)
    await borrower.until(b"keep-alive", borrower.body.count(b"keep-alive") + 2)
    cluster.slots.finish_all()
    assert (await borrower).events[-1] == "[DONE]"


async def test_a_borrower_that_leaves_as_it_is_reclaimed_frees_its_slot(start_cluster):
    cluster = await start_cluster(1)
    borrower, owner = await cluster.run("chem"), await cluster.enqueue("nlp")
    cluster.advance(2)
    await borrower.disconnect()
    cluster.slots.finish_all()
    assert (await owner).status == 200
    assert (cluster.queue.snapshot().held, cluster.queue.snapshot().waiting) == (0, 0)


@pytest.fixture
def against_a_stream(start_cluster, engine):
    async def start(settings):
        cluster = await start_cluster(1, settings)
        engine.reply = in_turn(stream(delta("one", counts=usage(10, 1)), asyncio.Event()), answer())
        borrower = cluster.send("chem", stream=True)
        await borrower.until(b"one")
        owner = await cluster.enqueue("nlp")
        cluster.advance(60)
        return cluster, borrower, owner

    return start


async def test_an_owner_waits_for_a_stream_in_mid_answer(against_a_stream):
    cluster, borrower, owner = await against_a_stream("")
    await cluster.gateway.get("/v1/models")
    assert (borrower.task.done(), cluster.queue.snapshot().waiting) == (False, 1)
    await borrower.disconnect()
    assert (await owner).status == 200


async def test_reclaim_streams_ends_a_borrowers_stream_with_an_error_event(against_a_stream):
    cluster, borrower, owner = await against_a_stream("reclaim_streams = true")
    assert ((await owner).status, (await borrower).error["code"]) == (200, "reclaimed")
    record = await cluster.record_of(borrower)
    assert (record.outcome, record.cost, record.reclaims, record.reclaimed_slot_ms) == (
        "partial",
        20_000,
        1,
        0,
    )


async def test_without_max_active_an_owners_silent_stream_reclaims_a_borrower(start_gateway, engine):
    gateway = await start_gateway(pool(capacity=1, extra='reclaim_after = "20ms"'), model(engine.url))
    engine.reply = slots = Slots(1)
    borrower = gateway.chat(key=await gateway.new_key("chem"), user="borrower")
    await eventually(lambda: slots.running)
    owner = gateway.chat(stream=True, user="owner")
    await eventually(lambda: "owner" in slots.started)
    slots.finish_all()
    assert [(await owner).status, (await borrower).status] == [200, 200]


@pytest.mark.parametrize("streams", ["false", "true"])
async def test_reclaims_failures_and_leaving_clients_together_leak_nothing(start_gateway, engine, streams):
    settings = pool(extra=f'reclaim_after = "1ms"\nreclaim_streams = {streams}')
    gateway = await start_gateway(settings, model(engine.url, upstream="max_active = 4"))
    chance = random.Random(7)

    async def reply(request):
        await asyncio.sleep(chance.random() / 50)
        return await (error(500) if chance.random() < 0.1 else answer(completion=20))(request)

    async def client(key, pause):
        for _ in range(20):
            await asyncio.sleep(chance.random() * pause)
            sent = gateway.chat(key=key, stream=chance.random() < 0.5, n=chance.choice([1, 1, 2]))
            await asyncio.wait([sent.task], timeout=chance.choice([0.005, None, None]))
            await sent.disconnect()

    engine.reply = reply
    owner, borrower = await gateway.new_key("nlp"), await gateway.new_key("chem")
    await asyncio.gather(client(owner, 0.04), client(owner, 0.04), *(client(borrower, 0) for _ in range(6)))

    records = await gateway.records()
    assert len(records) == 160
    assert {record.error_code for record in records} <= {"", "reclaimed", "upstream_error"}
    assert any(record.reclaims for record in records)
    gauges = ("inflight", "inflight_tokens", "upstream_inflight", "queue_depth")
    assert [gateway.metric(f"llmflow_{name}") for name in gauges] == [0] * len(gauges)
