"""How fast a batch's lines start, and what they leave to others."""

import asyncio

import pytest

from accounts.models import Key
from llmflow.core.db.queries import run_query
from proxy.batches.storage import FolderStore
from proxy.errors import ApiError
from proxy.limits.refused_calls import KEPT_SECONDS
from tests.support.batches import requests, submit
from tests.support.clock import Clock, eventually
from tests.support.configuration import model
from tests.support.engine import DONE, answer, delta, error, hang_up, in_turn, stream, usage
from tests.support.files import line
from tests.support.simulated import say, until_probed, words
from tests.support.usage import put_budget

pytestmark = pytest.mark.long

LINE_COST = 40_000


def queue_of(gateway):
    return gateway.gateway.dispatcher.pools["main"].snapshot()


@pytest.mark.parametrize("capacity", [1, 40])
async def test_one_batch_fills_a_pool_and_queues_only_a_few_lines(start, engine, valve, capacity):
    gateway = await start(capacity=capacity, queue="queue_size = 0")
    batch = await submit(gateway, requests(capacity + 20))
    await eventually(lambda: engine.running == capacity and queue_of(gateway).waiting == 2 + capacity // 4)
    valve.let(3)
    await batch.has_completed(3)
    await eventually(lambda: engine.running == capacity and queue_of(gateway).waiting == 2 + capacity // 4)
    valve.let()
    await batch.has_one_answer_and_one_record_for_each_of(capacity + 20)


async def test_a_batch_leaves_the_queue_and_half_of_its_keys_limits_to_interactive_calls(
    start, engine, valve, shared
):
    gateway = await start(shared, capacity=2, queue="queue_size = 1")
    key = await gateway.new_key(max_inflight=6)
    batch = await submit(gateway, requests(10), key=key)
    await eventually(lambda: engine.running == 2 and queue_of(gateway).waiting == 1)
    await batch.waiting_for("rate_limit_exceeded")
    for _ in range(3):
        assert (await gateway.chat(key=key, user="interactive")).status == 200
    assert len(await gateway.records()) == 3


async def test_a_batch_and_other_calls_together_keep_within_a_limit(start):
    gateway = await start(clock=Clock())
    key = await gateway.new_key(rpm=4)
    batch = await submit(gateway, requests(10), key=key)
    await batch.has_completed(2)
    await batch.waiting_for("rate_limit_exceeded")
    assert [(await gateway.chat(key=key)).status for _ in range(3)] == [200, 200, 429]


async def test_a_line_gives_its_keys_only_place_to_a_refused_call(start, engine, valve, shared):
    gateway = await start(shared, clock=(clock := Clock()))
    key = await gateway.new_key(max_inflight=1)
    batch = await submit(gateway, requests(1), key=key)
    await eventually(lambda: engine.running)
    assert (await gateway.chat(key=key, user="interactive")).status == 429
    await eventually(lambda: engine.cancelled == 1)
    assert "go first" in await batch.waiting_for("rate_limit_exceeded")
    assert (await gateway.chat(key=key, user="interactive")).status == 200
    assert len(engine.received) == 2
    clock.advance(KEPT_SECONDS + 1)
    valve.let()
    await batch.has_one_answer_and_one_record_for_each_of(1)


@pytest.mark.parametrize("limit", [{"rpm": 1}, {"tpm": 13}], ids=["rpm", "tpm"])
async def test_the_next_turn_at_a_limit_that_one_line_fills_is_a_refused_calls(start, engine, limit):
    gateway = await start(clock=(clock := Clock()))
    key = await gateway.new_key(**limit)
    batch = await submit(gateway, requests(2), key=key)
    await batch.has_completed(1)
    assert (await gateway.chat(key=key)).status == 429
    clock.advance(75)
    await batch.until(lambda now: "go first" in (now["waiting"] or {}).get("message", ""))
    assert (await gateway.chat(key=key)).status == 200
    clock.advance(75)
    await batch.has_one_answer_and_one_record_for_each_of(2)


async def test_lines_hold_half_of_what_is_left_of_a_budget_at_most(start, engine, valve, shared):
    gateway = await start(shared, capacity=16)
    # Each line holds a little over 0.01.
    await put_budget(gateway, 0.07)
    batch = await submit(gateway, requests(12, max_tokens=1000))
    await eventually(lambda: engine.running == 3)
    await batch.waiting_for("budget_held")
    assert (await gateway.chat(user="interactive", max_tokens=1000)).status == 200
    assert len(engine.received) == 4
    valve.let()
    await batch.has_one_answer_and_one_record_for_each_of(12)


async def test_a_persons_batches_take_turns_at_a_limit_of_one_request(gateway, engine, valve, monkeypatch):
    monkeypatch.setattr("proxy.batches.running.feeder.MAX_RETRY_SECONDS", 1)
    key = await gateway.new_key(max_inflight=1)
    both = [await submit(gateway, requests(8, user=name), key=key) for name in "ab"]
    for batch in both:
        await batch.waiting_for("rate_limit_exceeded")
    valve.let()
    for batch in both:
        await batch.ended()
    assert engine.most_running == 1
    assert 2 <= [each.body["user"] for each in engine.received[:8]].count("b") <= 6


async def test_a_batch_waits_out_its_rate_limit(start):
    gateway = await start(clock=(clock := Clock()))
    batch = await submit(gateway, requests(4), key=await gateway.new_key(rpm=4))
    await batch.has_completed(2)
    assert "4 requests a minute" in await batch.waiting_for("rate_limit_exceeded")
    await eventually(lambda: gateway.metric("llmflow_batches_waiting", reason="rate_limit_exceeded") == 1)
    clock.advance(60)
    await batch.has_one_answer_and_one_record_for_each_of(4)


async def test_a_batch_waits_while_its_budget_is_spent_and_goes_on_when_it_is_raised(start, shared):
    gateway = await start(shared)
    await put_budget(gateway, 2.5 * LINE_COST / 1e9)
    batch = await submit(gateway, requests(6, max_tokens=3))
    assert "is spent for this month" in await batch.waiting_for("insufficient_quota")
    assert (await batch.has_completed(3))["request_counts"] == {"total": 6, "completed": 3, "failed": 0}
    await put_budget(gateway, 1)
    await batch.has_one_answer_and_one_record_for_each_of(6)


async def test_a_line_whose_top_up_is_refused_starts_again_with_a_whole_hold(start, engine, monkeypatch):
    monkeypatch.setattr("proxy.limits.estimates.STEP_TOKENS", 16)
    monkeypatch.setattr("proxy.pipeline.top_ups.BYTES_BETWEEN_LOOKS", 1)
    gateway = await start(chat=model(engine.url, extra="context_length = 512"))
    await put_budget(gateway, 1)
    refusals = []

    def refuse(self, output, on_answer):
        refusals.append(output)
        on_answer(ApiError(429, "budget_held", "It is held."))

    monkeypatch.setattr("proxy.pipeline.spending.Spending.top_up", refuse)
    tokens = [delta("word", counts=usage(10, number)) for number in range(1, 40)]
    engine.reply = in_turn(stream(*tokens, asyncio.Event(), DONE), answer(completion=40))
    batch = await submit(gateway, requests(1))
    await batch.has_one_answer_and_one_record_for_each_of(1)
    assert (bool(refusals), (await gateway.record()).completion_tokens) == (True, 40)


async def test_a_batch_waits_for_a_model_with_no_server(start, engine):
    await engine.stop()
    gateway = await start('health { interval = "100ms" }', "retries = 0")
    batch = await submit(gateway, requests(3))
    await batch.waiting_for("no_healthy_upstream")
    await engine.start(engine.port)
    await batch.has_one_answer_and_one_record_for_each_of(3)


async def test_a_batch_waits_while_its_model_is_withdrawn(start, engine, valve):
    first = await start()
    batch = await submit(first, requests(6), key=first.key)
    await eventually(lambda: engine.running)
    batch.gateway = await start(chat=model(engine.url, name="other"))
    await batch.waiting_for("model_not_found")
    batch.gateway = await start()
    valve.let()
    await batch.has_one_answer_and_one_record_for_each_of(6)


async def test_a_busy_engine_puts_a_line_off_and_its_words_are_not_stored(start, engine):
    gateway = await start("retries = 0")
    engine.reply = error(429, "Too busy for: the secret prompt")
    batch = await submit(gateway, requests(1))
    assert "secret" not in await batch.waiting_for("upstream_unavailable")
    engine.reply = answer()
    await batch.has_one_answer_and_one_record_for_each_of(1)


async def test_a_line_that_keeps_breaking_the_connection_fails_and_the_others_go_on(start, engine):
    gateway = await start("retries = 0")

    async def reply(request):
        return await (hang_up() if "seed" in await request.json() else answer())(request)

    engine.reply = reply
    batch = await submit(gateway, line("poison", seed=1) + b"\n" + requests(2))
    (failed,) = await batch.lines("error")
    assert (failed["custom_id"], failed["response"]["status_code"]) == ("poison", 502)
    assert sum("seed" in each.body for each in engine.received) == 3


async def test_a_files_bad_lines_do_not_shut_out_its_sender(gateway, monkeypatch):
    monkeypatch.setattr("proxy.limits.refused_bodies.LEAST_BYTES", 1 << 30)
    assert len(await (await submit(gateway, requests(8, n=10**6))).lines("error")) == 8
    assert (await gateway.chat()).status == 200


async def test_a_line_pauses_for_each_interactive_call_and_keeps_its_progress(start, start_simulated):
    engine, clock = await start_simulated("vllm", slots=1), Clock()
    gateway = await start(capacity=1, chat=model(engine.url, upstream="max_active = 1"), clock=clock)
    await until_probed(gateway)
    engine.allowance = 3
    batch = await submit(gateway, line("0", messages=say(words(20))))
    for pause in range(3):
        await engine.generation(2 * pause)
        await gateway.gateway.cluster.servers[engine.url].client.ask("/health", None)
        interactive = gateway.chat(stream=True, messages=say(words(10)))
        generation = await engine.generation(2 * pause + 1)
        clock.advance(100)
        generation.release()
        assert (await interactive).status == 200
    engine.release()
    await batch.has_one_answer_and_one_record_for_each_of(1)
    (output,) = await batch.lines("output")
    assert output["response"]["body"]["choices"][0]["message"]["content"] == words(20)
    record = (await gateway.records())[-1]
    assert (record.pauses, record.reclaims) == (3, 3)


async def test_time_in_the_queue_does_not_count_towards_a_lines_time_limit(start, engine, valve, monkeypatch):
    monkeypatch.setattr("proxy.pipeline.run.LINE_CHECK_SECONDS", 0.01)
    gateway = await start('limits { max_request_duration = "60s" }', capacity=1, clock=(clock := Clock()))
    batch = await submit(gateway, requests(2))
    await eventually(lambda: engine.running and queue_of(gateway).waiting)
    clock.advance(61)
    await eventually(lambda: len(engine.received) == 2 and engine.running == 1)
    valve.let()
    assert [each["response"]["status_code"] for each in await batch.lines("error")] == [504]
    assert [each["custom_id"] for each in await batch.lines("output")] == ["1"]


async def test_the_allowlist_is_checked_when_a_batch_is_submitted(gateway, engine, valve):
    key = await gateway.new_key()
    await run_query(lambda: Key.objects.update(allowlist=["127.0.0.0/8"]))
    batch = await submit(gateway, requests(1), key=key)
    await eventually(lambda: engine.running)
    await gateway.gateway.open_requests.in_turn.run_once()
    valve.let()
    await batch.has_one_answer_and_one_record_for_each_of(1)


async def test_lines_stop_while_there_is_still_room_to_write_their_results(gateway, valve, monkeypatch):
    batch = await submit(gateway, requests(20))
    valve.let(5)
    await batch.has_completed(5)
    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "room", lambda self: 2500)
        await batch.waiting_for("storage_full")
        await eventually(lambda: not queue_of(gateway).waiting)
    valve.let()
    await batch.has_one_answer_and_one_record_for_each_of(20)


async def test_a_teams_unfinished_results_are_bounded_by_its_quota(start, engine):
    gateway = await start(capacity=1, settings="team_quota_bytes = 5000\nmax_file_bytes = 5000")
    engine.reply = in_turn(*[answer()] * 20, error(429))
    batch = await submit(gateway, requests(25))
    await batch.waiting_for("file_quota_exceeded")
    await batch.cancel()
    assert len(await batch.lines("output")) + len(await batch.lines("error")) == 25
