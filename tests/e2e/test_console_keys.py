"""Chromium sets up a front end's key, and uses the playground when things go less than well."""

import asyncio
import time

import httpx
import jwt
import pytest
from playwright.async_api import expect

from tests.e2e.test_console import Console, follow, press
from tests.support.browser import (
    browser,  # noqa: F401 - a fixture.
    shown_secret,
)
from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.engine import DONE, FakeEngine, delta, stream, usage
from tests.support.gateway import CHAT
from tests.support.processes import free_port
from tests.support.serve import serving

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """One slot, so that a second request queues."""
    port, health = free_port(), "health {\nfailure_threshold = 1000\n}"
    models = [
        model(f"http://127.0.0.1:{port}", name=name, upstream="max_active = 1") for name in ("chat", "coder")
    ]
    with serving(tmp_path_factory.mktemp("console"), pool(capacity=1), *models, health) as served:
        served.engine_port = port
        yield served


@pytest.fixture
async def console(served, browser):  # noqa: F811
    console = Console(served, browser)
    console.engine = await FakeEngine().start(served.engine_port)
    yield console
    await console.engine.stop()


async def test_an_admin_sets_up_a_signing_front_end_and_a_member_finds_their_call(console):
    member = await console.sign_in("reader@north.example", "member", team="vision")
    page = await console.sign_in("north-admin", "org_admin", org="north")
    await page.goto("/console/new/key?team=nlp")
    await page.get_by_label("Belongs to").select_option("front-end")
    await press(page, "Create key")
    key = await shown_secret(page)
    await follow(page, "Done")
    await follow(page, "Require signing")
    await press(page, "Make secret")
    claims = {"email": "Reader@north.example", "iss": "open-webui", "exp": time.time() + 300}
    token = jwt.encode(claims, await shown_secret(page))
    await follow(page, "Done")
    await expect(page.get_by_text("A signed token")).to_be_visible()
    async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
        headers = {"authorization": f"Bearer {key}", "x-openwebui-user-jwt": token}
        reply = await client.post(f"{console.url}/v1/chat/completions", json=CHAT, headers=headers)
    path = f"requests/{reply.headers['x-request-id']}"
    await eventually(lambda: console.served.admin("GET", path).is_success)
    await member.goto(f"/console/{path}")
    for words in ("north / vision", "used by reader@north.example"):
        await expect(member.locator("main")).to_contain_text(words)
    assert page.problems == []


async def test_the_playground_says_what_becomes_of_each_message(console):
    page = await console.sign_in("student", "member", team="nlp")
    console.admin("PUT", "users/student/roles", {"role": "member", "team": "chem"})
    console.admin("PUT", "teams/chem/models", {"models": ["chat"]})
    usable, _ = (
        console.admin("POST", "keys", {"team": team, "owner": "student"}) for team in ("nlp", "chem")
    )
    await page.goto("/console/playground?model=coder")
    await expect(page.get_by_label("Charge to")).to_have_value(usable["id"])
    message, last = page.get_by_label("Message"), page.locator(".assistant").last

    console.engine.reply = stream(release := asyncio.Event(), DONE)
    holder = asyncio.create_task(console.chat(usable["key"], stream=True))
    await eventually(lambda: console.engine.received)
    await message.fill("Write.")
    await page.get_by_role("button", name="Send").dblclick()
    await expect(last).to_contain_text("Waiting for a slot")
    await press(page, "Stop")
    await expect(last).to_have_text("StoppedDetails")
    release.set()
    await holder

    await page.route("**/playground/*", lambda route: route.abort(), times=1)
    await press(page, "Send")
    await expect(last).to_contain_text("The connection to the gateway was lost")

    rest, lines = asyncio.Event(), "line\n" * 80
    console.engine.reply = stream(delta(lines), rest, delta(lines, counts=usage(), finish="length"), DONE)
    await press(page, "Send")
    await expect(last).to_contain_text("line")
    log = page.get_by_role("log")
    assert await log.evaluate("log => { const followed = log.scrollTop; log.scrollTop = 0; return followed }")
    rest.set()
    await expect(last).to_contain_text("Cut short")
    assert await log.evaluate("log => log.scrollTop") == 0
    await expect(page.locator(".turn")).to_have_count(2)
    assert console.engine.received[-1].body["messages"] == [{"role": "user", "content": "Write."}]
