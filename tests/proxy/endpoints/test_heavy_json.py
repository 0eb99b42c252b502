import asyncio
import gc
import threading
import weakref

import pytest

from proxy.endpoints.heavy_json import work_on
from proxy.errors import ApiError, invalid
from proxy.limits import estimates, memory
from tests.support.clock import eventually
from tests.support.engine import never

CROWDED = b"[" + b"0," * 20_000 + b"0]"


@pytest.mark.parametrize(
    ("text", "stays"),
    [
        pytest.param(b"{}", True, id="small"),
        pytest.param(b'"%b"' % (b"word " * 40_000), True, id="a long prompt"),
        pytest.param(b'"%b"' % (rb"f(\"a\", b[0]) " * 10_000), True, id="code in a prompt"),
        pytest.param(CROWDED, False, id="many values"),
        pytest.param(b'["%b",%b]' % (b"a, long, text " * 5000, CROWDED), False, id="many values after text"),
        pytest.param(rb'["\\",%b]' % CROWDED, False, id="many values after a backslash"),
        pytest.param(b'"%b"' % (b"{}," * 50_000), False, id="many values in a tool's arguments"),
        pytest.param(CROWDED + b'"' * 300_000, False, id="too many strings to look through"),
        pytest.param(bytes(1 << 20), False, id="huge"),
    ],
)
async def test_only_heavy_text_leaves_the_event_loop(text, stays):
    assert (await work_on(text, threading.current_thread, whose="a") is threading.current_thread()) is stays


async def test_a_flood_delays_someone_elses_body_by_one():
    order = []
    await asyncio.gather(*(work_on(CROWDED, lambda who=who: order.append(who), whose=who) for who in "aaaab"))
    assert "".join(order) == "abaaa"


async def test_a_refused_body_is_freed_without_the_garbage_collector():
    class Work:
        def __call__(self):
            raise invalid(None, "No.")

    gc.disable()
    try:
        work = Work()
        kept = weakref.ref(work)
        try:
            await work_on(CROWDED, work, whose="a")
        except ApiError as error:
            assert error.message == "No."
        del work
        await work_on(CROWDED, int, whose="a")
        assert kept() is None
    finally:
        gc.enable()


async def test_a_body_whose_client_leaves_while_it_waits_is_never_parsed(gateway, engine):
    held = threading.Event()
    busy = asyncio.create_task(work_on(CROWDED, held.wait, whose="another"))
    try:
        reply = gateway.chat(extra=[0] * 20_000)
        await eventually(lambda: memory.account.used > 40_000)
        await reply.disconnect()
        assert memory.account.used == 0
    finally:
        held.set()
        await busy
    assert ((await gateway.record()).outcome, engine.received) == ("aborted", [])


async def test_a_crowded_body_is_not_read_on_the_event_loop_for_its_bill(gateway, engine, monkeypatch):
    threads = []
    monkeypatch.setattr(estimates, "decode", lambda body: threads.append(threading.current_thread()) or {})
    engine.reply = never
    reply = gateway.chat(extra=[0] * 20_000)
    await eventually(lambda: engine.received)
    await reply.disconnect()
    await gateway.record()
    assert [thread.name for thread in threads] == ["json_0"]
