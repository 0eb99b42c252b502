"""Chromium reads the Models page, meets a fallback, and sets a notice that a second replica then gives."""

import contextlib
from datetime import UTC, datetime, timedelta

import pytest
from playwright.async_api import expect

from tests.e2e.test_console import AXE, FAULTS, LOOKS, Console, follow, press
from tests.e2e.test_replicas import REPLICA, Cluster
from tests.support.browser import browser  # noqa: F401 - a fixture.
from tests.support.clock import eventually
from tests.support.configuration import model
from tests.support.redis import running_redis
from tests.support.serve import serving

pytestmark = pytest.mark.long

DRAINED = "drain = true"


@pytest.fixture
def replicas(postgres, tmp_path, engine):
    with running_redis(tmp_path / "redis") as redis, contextlib.ExitStack() as stack:
        cluster, idle = Cluster(tmp_path, postgres.new_database(), redis), "http://127.0.0.1:1"
        cluster.engine_port = engine.port
        parts = (
            *cluster.parts(),
            model(idle, name="large", upstream=DRAINED, extra='kind = "chat"\nfallbacks = ["chat"]'),
            model(idle, name="coder", upstream=DRAINED, extra='retires_at = "2999-06-30"'),
            model(idle, name="embed", upstream=DRAINED, extra='kind = "embedding"'),
            model(name="old", extra='retires_at = "2020-01-01"\nfallbacks = ["large"]'),
        )
        cluster.replicas = [stack.enter_context(serving(tmp_path / n, *parts, command=REPLICA)) for n in "ab"]
        yield cluster


async def test_the_pages_say_what_the_gateway_does(replicas, browser):  # noqa: F811
    if not AXE.exists():
        pytest.skip("axe-core is not installed: run tests/real/install")
    await eventually(replicas.is_well)
    console, other = (Console(replica, browser) for replica in replicas.replicas)
    member = await console.sign_in("student", "member", team="nlp")
    key = console.admin("POST", "keys", {"team": "nlp", "owner": "student"})["key"]
    await follow(member, "Models")
    cards = {"embed": "/v1/embeddings", "coder": "30 Jun 2999", "old": "Use large instead."}
    for name, words in cards.items():
        card = member.locator("section").filter(has=member.get_by_role("heading", name=name, exact=True))
        await expect(card).to_contain_text(words)
    await follow(member, "Try it: large")
    await expect(member.get_by_label("Model").locator("option")).to_have_text(
        ["large", "chat", "coder (retires on 2999-06-30)"]
    )
    await member.get_by_label("Message").fill("Write.")
    await press(member, "Send")
    await expect(member.locator(".assistant")).to_contain_text("large is down, so chat answers.word word end")

    async def is_told():
        return "New drivers." in (await other.chat(key, model="coder")).text

    admin = await console.sign_in("gateway-admin", "proxy_admin")
    await follow(admin, "Models")
    await follow(admin, "Announce maintenance")
    await admin.get_by_label("Text").fill("New drivers.")
    await admin.get_by_label("About").select_option("coder")
    await admin.get_by_label("Ends").fill(f"{datetime.now(UTC) + timedelta(hours=3):%Y-%m-%dT%H:%M}")
    await press(admin, "Set notice")
    await expect(admin.locator(".banner")).to_contain_text("Maintenance of coder until")
    await eventually(is_told)
    assert int((await other.chat(key, model="coder")).headers["retry-after"]) > 7200
    await follow(member, "Overview")
    await expect(member.locator(".banner")).to_contain_text("New drivers.")
    await admin.evaluate(AXE.read_text())
    for theme, size, rules in LOOKS:
        await admin.emulate_media(color_scheme=theme)
        await admin.set_viewport_size(size)
        await admin.wait_for_selector(f"html[data-bs-theme={theme}]")
        assert await admin.evaluate(FAULTS, rules) == []

    async def is_over():
        return not await is_told()

    await follow(admin, "Remove the notice: New drivers.")
    await press(admin, "Remove notice")
    await expect(admin.get_by_text("The notice is removed.")).to_be_visible()
    await expect(admin.locator(".banner")).to_have_count(0)
    await eventually(is_over)
    assert member.problems + admin.problems == []
