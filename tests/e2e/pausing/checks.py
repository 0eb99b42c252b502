"""What pausing must do on a real engine. The tests run these on llama.cpp, `make bench-pausing` on both."""

import asyncio
import signal

import orjson

from proxy.engines.kinds import ENGINES
from proxy.engines.resuming import Step, progress_on
from tests.e2e.pausing.clients import Call, cluster
from tests.support.configuration import write_config


async def check_whole(site, call, tokens):
    """One answer, with one ID, whose record says what its client was told. Returns the record."""
    (usage,), record = call.usages, await site.record_of(call)
    assert (len(call.ids), call.finishes, usage.completion_tokens) == (1, ["length"], tokens), vars(call)
    told = ("completed", usage.prompt_tokens, tokens, False)
    assert (
        tuple(record[name] for name in ("outcome", "prompt_tokens", "completion_tokens", "estimated")) == told
    )
    assert "\ufffd" not in call.thought + call.content
    return record


def check_like(engine, call, uncut):
    """A real model may take either of two almost equally likely words, so only vLLM's must be equal."""
    assert call.usages[0].prompt_tokens == uncut.usages[0].prompt_tokens
    text = call.thought + call.content
    assert text.count(text[:20]) <= max(1, (uncut.thought + uncut.content).count(text[:20])), text
    assert engine.kind != "vllm" or call.answer == uncut.answer


async def owners_pause_borrowers(site, engine, tokens):
    """Both slots are held by a plain and a streamed borrower. Returns the owners' calls and records."""
    chat, owner = engine.long_chat(tokens), site.client("nlp")
    # A plain request with a `logit_bias` is not sent as a stream, and so cannot be paused.
    bodies = engine.long_text(tokens) if "logit_bias" in chat else chat, chat | {"stream": True}
    uncut = await _uncut(owner, engine, bodies)
    clients = site.client("chem"), site.client("chem")
    borrowers = [Call(client, body) for client, body in zip(clients, bodies, strict=True)]
    await borrowers[1].has_had(8)
    short = engine.long_text(16) | {"stream": True}
    owners = await asyncio.gather(Call(owner, short), Call(owner, short))
    await asyncio.gather(*borrowers)
    assert max(call.ended_at for call in owners) < min(call.ended_at for call in borrowers)
    for call, client, whole in zip(borrowers, clients, uncut, strict=True):
        record = await check_whole(site, call, tokens)
        check_like(engine, call, whole)
        assert (record["pauses"], record["moves"]) == (1, 0), str(record)
        spend = site.spend_of(client)
        charged = spend["requests"], spend["prompt_tokens"], spend["completion_tokens"]
        assert charged == (1, whole.usages[0].prompt_tokens, tokens)
    return [(call, await site.record_of(call)) for call in owners]


async def streams_outlive_a_server(site, engines, tokens, lose_first, each=2):
    """Both servers have `each` streams when `lose_first` is called. Returns the moved ones' records."""
    client, engine = site.client("nlp"), engines[1]
    bodies = [engine.long_chat(tokens), engine.long_text(tokens)]
    uncut = await _uncut(client, engine, bodies)
    calls = [Call(client, body | {"stream": True}) for body in bodies for _ in range(each)]
    for call in calls:
        await call.has_had(6)
    lose_first()
    await asyncio.gather(*calls)
    records = [await check_whole(site, call, tokens) for call in calls]
    for number, call in enumerate(calls):
        check_like(engine, call, uncut[number // each])
    assert sorted(record["moves"] for record in records) == [0] * each + [1] * each, records
    assert {record["upstream"] for record in records} == {"gpu2"}
    return [record for record in records if record["moves"]]


def drain_first(site, engines):
    pool, model = cluster(engines[0].kind, [engine.url for engine in engines])
    drained = model.replace("max_active = 2", "max_active = 2\ndrain = true", 1)
    write_config(site.served.config_path.parent, 'listen = "127.0.0.1:0"', pool, drained)
    site.served.process.send_signal(signal.SIGHUP)


async def cut_everywhere(site, cutter, kind, body, choose=list):
    """Breaks an answer off at each checkpoint that `choose` picks, and on vLLM at the events between too.

    Returns the uncut call and, for each cut, the text that was kept and the call.
    """
    client, body = site.client("nlp"), body | {"stream": True}
    uncut = await Call(client, body)
    events, results = list(cutter.recorded), []
    for cut, kept, following in choose(list(_cuts(kind, events, body["max_tokens"]))):
        cutter.replay = events[: cut + 1]
        call = await Call(client, body)
        text = call.thought + call.content
        assert text.startswith(kept + following) and "\ufffd" not in text, (kept, text)
        assert (len(call.ids), len(call.finishes), len(call.usages)) == (1, 1, 1)
        assert call.usages[0].prompt_tokens == uncut.usages[0].prompt_tokens
        if kind == "vllm":
            assert (call.answer, call.usages[0].total_tokens) == (uncut.answer, uncut.usages[0].total_tokens)
        results.append((kept, call))
    # Otherwise an answer that had been started again would pass for a resumed one.
    assert [(await site.record_of(call))["moves"] for _, call in results] == [1] * len(results)
    return uncut, results


async def _uncut(client, engine, bodies):
    """Of a real model, which is slow, only the start."""
    return [
        await Call(client, body if engine.kind == "vllm" else body | {"max_tokens": 8}) for body in bodies
    ]


def _cuts(kind, events, max_tokens):
    """For each: its event's number, the text to its checkpoint, and the character that has to come next."""
    progress, text, steps = progress_on(ENGINES[kind], max_tokens), "", []
    for event in events[:-1]:
        chunk = orjson.loads(progress.without_prompt(event).removeprefix(b"data: "))
        for choice in chunk["choices"]:
            delta = choice.get("delta") or {"content": choice.get("text")}
            text += "".join(delta.get(name) or "" for name in ("reasoning", "reasoning_content", "content"))
            is_last = choice.get("finish_reason")
        if (step := progress.add(chunk)) is Step.NO_RETURN or is_last:
            break
        steps.append((step, len(text)))
    kept = 0
    for number, (step, length) in enumerate(steps):
        kept = length if step is Step.CHECKPOINT else kept
        if step is Step.CHECKPOINT or (kept and kind == "vllm"):
            yield number, text[:kept], text[kept : kept + 1]
