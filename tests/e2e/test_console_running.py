"""Chromium on one replica watches and stops what runs on another, with real Redis and PostgreSQL."""

import asyncio
import contextlib
import signal

import httpx
import pytest
from playwright.async_api import expect

from tests.e2e.test_console import AXE, FAULTS, LOOKS, Console, follow, press
from tests.support.browser import browser  # noqa: F401 - a fixture.
from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.engine import FakeEngine, answer, delta, error, stream, usage
from tests.support.gateway import CHAT
from tests.support.processes import free_port
from tests.support.real import postgres_server
from tests.support.redis import running_redis
from tests.support.serve import serving

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    folder, ports = tmp_path_factory.mktemp("running"), [free_port(), free_port()]
    with (
        postgres_server() as postgres,
        running_redis(folder / "redis") as redis,
        contextlib.ExitStack() as stack,
    ):
        (folder / "dsn").write_text(postgres.new_database())
        (folder / "secret.key").write_text("test-secret-key-0123456789abcdefghijk")
        shared = [
            f'secret_key_file = "../secret.key"\n{redis.hcl}',
            'store {\nkind = "postgres"\ndsn_file = "../dsn"\n}',
            "health {\nfailure_threshold = 1000\n}",
            pool(capacity=2, extra='queue_timeout = "10m"'),
            model(*(f"http://127.0.0.1:{port}" for port in ports), upstream="max_active = 1"),
        ]
        served = [stack.enter_context(serving(folder / name, *shared)) for name in ("watching", "working")]
        yield served, ports
    assert not any("Traceback" in replica.log.read_text() for replica in served)


@pytest.fixture
async def console(replicas, browser):  # noqa: F811
    """Its `other` is the replica that gets the requests."""
    (watching, working), ports = replicas
    console = Console(watching, browser)
    console.other, console.engines = (
        Console(working, browser),
        [await FakeEngine().start(port) for port in ports],
    )
    for replica in (watching, working):
        await eventually(lambda url=replica.url: httpx.get(f"{url}/healthz", trust_env=False).is_success)
    yield console
    for engine in console.engines:
        await engine.stop()
    assert [problem for page in console.pages for problem in page.problems] == []


def reply_with(console, reply):
    for engine in console.engines:
        engine.reply = reply


async def stream_from(replica, key):
    """It may wait for as long as a slow machine takes to walk the pages."""
    async with httpx.AsyncClient(trust_env=False, timeout=600) as client:
        body, headers = CHAT | {"stream": True}, {"authorization": f"Bearer {key}"}
        return await client.post(f"{replica.url}/v1/chat/completions", json=body, headers=headers)


async def check_looks(page):
    """Leaves the page at a phone's width."""
    if not AXE.exists():
        pytest.skip("axe-core is not installed")
    await page.evaluate(AXE.read_text())
    for theme, size, rules in LOOKS:
        await page.emulate_media(color_scheme=theme)
        await page.set_viewport_size(size)
        await page.wait_for_selector(f"html[data-bs-theme={theme}]")
        assert await page.evaluate(FAULTS, rules) == [], theme


async def test_a_lead_sees_a_sweep_cancels_one_request_and_then_stops_its_key(console):
    lead = await console.sign_in("lead", "team_admin", team="nlp")
    stranger = await console.sign_in("chemist", "team_admin", team="chem")
    console.admin("POST", "users", {"name": "ada"})
    console.admin("PUT", "users/ada/roles", {"role": "member", "team": "nlp"})
    key = console.admin("POST", "keys", {"team": "nlp", "owner": "ada", "name": "sweep"})
    for page in (lead, stranger):
        await follow(page, "Running")
        await expect(page.locator("#live-state")).to_have_text("Live")

    reply_with(console, stream(delta("one "), delta("two ", counts=usage(10, 2)), asyncio.Event()))
    sweep = [asyncio.create_task(stream_from(console.other, key["key"])) for _ in range(5)]
    await expect(lead.locator("[data-counts]")).to_have_text("2 running · 0 paused · 3 waiting")
    await expect(lead.locator("#heaviest tbody tr")).to_contain_text("0.00006")
    await expect(stranger.locator("[data-counts]")).to_have_text("0 running · 0 paused · 0 waiting")
    await check_looks(lead)

    first = lead.locator("[data-request]").first
    request_id, cancel = await first.get_attribute("data-request"), first.get_by_role("link")
    await cancel.focus()
    scrolled = await lead.locator("#open-rows").evaluate("rows => rows.scrollLeft")
    await expect(first).not_to_have_text(await first.text_content())
    await expect(cancel).to_be_focused()
    assert 0 < scrolled == await lead.locator("#open-rows").evaluate("rows => rows.scrollLeft")
    await lead.keyboard.press("Enter")
    await expect(lead.get_by_text("for ada in team nlp")).to_be_visible()
    await check_looks(lead)
    await press(lead, "Cancel request")
    await expect(lead.get_by_text("The request is cancelled.")).to_be_visible()
    (ended,), _ = await asyncio.wait(sweep, return_when=asyncio.FIRST_COMPLETED)
    assert ended.result().headers["x-request-id"] == request_id and "request_cancelled" in ended.result().text
    await expect(lead.locator("[data-counts]")).to_have_text("2 running · 0 paused · 2 waiting")

    await follow(lead, "Stop and suspend sweep")
    await press(lead, "Suspend key")
    assert sum("key_suspended" in reply.text for reply in await asyncio.gather(*sweep)) == 4
    await eventually(lambda: not any(engine.running for engine in console.engines))
    await lead.goto("/console/running?user=ada")
    await expect(lead.locator("[data-counts]")).to_have_text("0 running · 0 paused · 0 waiting")
    await expect(lead.locator("#heaviest tbody tr")).to_contain_text("Suspended")
    await follow(lead, "Past requests")
    await expect(lead.get_by_text("Cancelled", exact=True)).to_be_visible()


async def test_an_admin_reads_the_servers_and_drains_one_for_every_replica(console):
    page, key = await console.sign_in("operator-on-call", "proxy_admin"), console.served.new_key("vision")
    first, second = console.engines
    await follow(page, "Servers")
    gpu1, gpu2 = (page.locator(f"[data-server='chat/gpu{number}']") for number in (1, 2))
    await follow(page, "Drain chat/gpu1")
    await press(page, "Drain server")
    await expect(gpu1).to_contain_text("A gateway admin drained it.")
    await eventually(lambda: console.other.admin("GET", "servers")["data"][0]["state"] == "drained")

    second.reply = answer(prompt=80, cached=60)
    for _ in range(3):
        assert (await console.other.chat(key)).status_code == 200
    assert (len(first.received), len(second.received)) == (0, 3)
    await expect(gpu2).to_contain_text("75%")
    second.reply = error(500, "It choked on: Say hello.")
    assert (await console.other.chat(key)).status_code == 502
    await expect(gpu2).to_contain_text("It failed a request with an error of its own.")
    await expect(page.locator("main")).not_to_contain_text("Say hello")
    await check_looks(page)

    await follow(page, "Drain chat/gpu2")
    await expect(page.get_by_text("It is the last server of chat that is not drained.")).to_be_visible()
    await follow(page, "Cancel")
    await follow(page, "Put back chat/gpu1")
    await press(page, "Put back")
    await expect(gpu1).to_contain_text("In service")

    async def works_again():
        return (await console.other.chat(key)).status_code == 200

    await eventually(works_again)
    assert first.received


async def test_a_frozen_replica_is_said_to_be_missing(console):
    process = console.other.served.process

    async def is_missed():
        """It can be missed only while its lease lasts, so a slow machine gets further tries."""
        process.send_signal(signal.SIGSTOP)
        try:
            return (await asyncio.to_thread(console.admin, "GET", "running"))["missing_replicas"] == 1
        finally:
            process.send_signal(signal.SIGCONT)
            await eventually(lambda: console.other.admin("GET", "running")["missing_replicas"] == 0)

    await eventually(is_missed)
    await eventually(lambda: console.admin("GET", "running")["missing_replicas"] == 0)
