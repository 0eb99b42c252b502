"""Chromium walks the console of a served gateway, as its people would."""

import asyncio
import os
import subprocess
import sys

import httpx
import pytest
from django.urls import resolve
from playwright.async_api import expect

from tests.support.browser import browser, new_page  # noqa: F401 - a fixture.
from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.engine import DONE, FakeEngine, delta, stream, usage
from tests.support.gateway import CHAT
from tests.support.processes import free_port
from tests.support.real import INSTALLED
from tests.support.serve import serving
from tests.support.slots import Slots

pytestmark = pytest.mark.long

AXE = INSTALLED / "node" / "node_modules" / "axe-core" / "axe.min.js"
# The second look differs from the first only in what these rules examine.
LOOKS = [
    ("light", {"width": 1280, "height": 800}, None),
    ("dark", {"width": 360, "height": 740}, ["color-contrast", "scrollable-region-focusable", "button-name"]),
]
FAULTS = """async (runOnly) => {
  const options = { preload: false, resultTypes: ["violations"], ...(runOnly && { runOnly }) };
  const serious = (await axe.run(options)).violations
    .filter(({ impact }) => impact === "serious" || impact === "critical")
    .map(({ id, nodes }) => `${id}: ${nodes[0].html}`);
  const cutOff = [...document.querySelectorAll("main :not(.scroll *, svg *)")]
    .filter((element) => element.getBoundingClientRect().right > innerWidth)
    .map((element) => `cut off: ${element.cloneNode().outerHTML}`);
  return [...serious, ...cutOff];
}"""
CONTENTS = """async (path) => {
  const page = new DOMParser().parseFromString(await (await fetch(path)).text(), "text/html");
  const links = [...page.querySelectorAll("a[href^='/console/']")].map((link) => link.pathname);
  return [page.querySelectorAll("main form[method=post]").length, links];
}"""

expect.set_options(timeout=20_000)


class Console:
    def __init__(self, served, chromium):
        self.served, self.url, self._browser, self.pages = served, served.url, chromium, []

    def admin(self, method, path, body=None):
        return self.served.admin(method, path, body).raise_for_status().json()

    async def sign_in(self, name, role=None, **scope):
        """Takes one click."""
        if role:
            self.admin("POST", "users", {"name": name})
            self.admin("PUT", f"users/{name}/roles", {"role": role, **scope})
        page = await new_page(self._browser, base_url=self.url, reduced_motion="reduce")
        self.pages.append(page)
        await page.goto(self.url)
        await page.get_by_label("Admin token").fill(self.admin("POST", f"users/{name}/tokens", {})["token"])
        await press(page, "Sign in")
        await expect(page.get_by_role("heading", name="Overview")).to_be_visible()
        return page

    async def chat(self, key, **fields):
        async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
            headers = {"authorization": f"Bearer {key}"}
            return await client.post(f"{self.url}/v1/chat/completions", json=CHAT | fields, headers=headers)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """One server for all the walks. Each starts an engine of its own on the port that it expects."""
    port = free_port()
    health = "health {\nfailure_threshold = 1000\n}"
    with serving(
        tmp_path_factory.mktemp("console"), pool(), model(f"http://127.0.0.1:{port}"), health
    ) as served:
        served.engine_port = port
        yield served
    assert "Traceback" not in served.log.read_text() and "Warning" not in served.log.read_text()


@pytest.fixture
async def console(served, browser):  # noqa: F811
    console = Console(served, browser)
    console.engine = await FakeEngine().start(served.engine_port)
    yield console
    await console.engine.stop()
    assert [problem for page in console.pages for problem in page.problems] == []


async def follow(page, name):
    await page.get_by_role("link", name=name, exact=True).click()


async def press(page, name):
    await page.get_by_role("button", name=name, exact=True).click()


async def test_an_organisations_admin_creates_a_team_its_admin_and_its_budget(console):
    page = await console.sign_in("north-admin", "org_admin", org="north")
    await follow(page, "Teams")
    await follow(page, "New team")
    await page.get_by_label("Name").fill("speech")
    await press(page, "Create team")
    await follow(page, "Add people")
    await page.get_by_label("People", exact=True).fill("speech-lead")
    await page.get_by_label("Create an account").check()
    await page.get_by_label("Role").select_option("team_admin")
    await press(page, "Preview")
    await press(page, "Confirm")
    await expect(page.get_by_role("row", name="speech-lead Team admin")).to_be_visible()
    await follow(page, "Summary")
    await follow(page, "Set a budget")
    await page.get_by_label("Limit, in GPU-hours", exact=True).fill("250")
    await press(page, "Set budget")
    await expect(page.get_by_text("of 250 a month")).to_be_visible()

    lead = await console.sign_in("speech-lead")
    await expect(lead.get_by_text("of 250 a month")).to_be_visible()
    await follow(page, "Teams")
    await page.get_by_role("searchbox").press_sequentially("spe")
    await expect(page.locator("tbody tr")).to_have_count(1)
    assert "q=spe" in page.url


async def test_a_new_member_has_a_working_key_in_three_clicks_and_sees_its_spend(console):
    page = await console.sign_in("member-1", "member", team="nlp")
    await follow(page, "Create a key")
    await press(page, "Create key")
    for language, runner in (("curl", "sh"), ("Python", sys.executable)):
        code = await page.locator(f"#snippet-{language}").inner_text()
        options = {"capture_output": True, "text": True, "env": os.environ | {"no_proxy": "*"}}
        assert "Hello" in (await asyncio.to_thread(subprocess.run, [runner, "-c", code], **options)).stdout

    async def shows_both_calls():
        # A reload also shows that the page has stopped being the answer to a POST.
        await page.reload()
        return await page.locator("[data-spent]").inner_text() == "0.00008"

    await eventually(shows_both_calls)
    await follow(page, "Overview")
    await expect(page.get_by_role("img", name="GPU-hours over time")).to_be_visible()
    assert await page.evaluate("Chart.getChart('chart').data.datasets[0].data.at(-1)") == 0.00008


async def test_a_temporary_increase_brings_back_a_team_that_ran_out(console):
    key = console.served.new_key("chem")
    page = await console.sign_in("south-admin", "org_admin", org="south")
    await page.goto("/console/new/budget?kind=team&name=chem")
    await page.locator("[name=max_cost]").fill("0.00001")
    await press(page, "Set budget")
    await expect(page.get_by_text("The budget is set.")).to_be_visible()
    assert (await console.chat(key)).status_code == 200
    refused = await console.chat(key)
    assert refused.json()["error"]["code"] == "insufficient_quota"

    await page.goto("/console/")
    await page.get_by_role("link", name="chem has used up its budget").click()
    await follow(page, "Raise for a while")
    await page.get_by_label("Extra").fill("5")
    await press(page, "Raise budget")
    await expect(page.get_by_text("The limit is now 5.00001 GPU-hours")).to_be_visible()
    assert (await console.chat(key)).status_code == 200


async def test_the_live_page_moves_under_load(console):
    console.engine.reply = slots = Slots(100)
    page, key = await console.sign_in("watcher", "proxy_viewer"), console.served.new_key("vision")
    await follow(page, "Fair share")
    await expect(page.get_by_role("status")).to_have_text("Live")
    calls = asyncio.gather(*(console.chat(key, user="load") for _ in range(12)))
    for words in ("4 held", "1 borrowed", "vision 4 (+8 waiting)", "In service"):
        await expect(page.locator("#pools")).to_contain_text(words)
    slots.finish_all()
    await calls
    await expect(page.locator("[data-held]")).to_have_text("0")


async def test_the_playground_streams_and_shows_the_answer_as_text(console):
    rest = asyncio.Event()
    console.engine.reply = stream(
        delta("<b>bold</b>"), rest, delta(" end", counts=usage(), finish="stop"), DONE
    )
    page = await console.sign_in("member-2", "member", team="nlp")
    console.served.new_key(owner="member-2")
    await follow(page, "Playground")
    await page.get_by_label("Message").fill("Say something.")
    await page.keyboard.press("Enter")
    await expect(page.locator(".assistant .text")).to_have_text("<b>bold</b>")
    rest.set()
    await expect(page.locator(".assistant .text")).to_have_text("<b>bold</b> end")
    await expect(page.get_by_role("link", name="Details")).to_be_visible()


async def test_a_viewer_finds_nothing_to_change(console):
    key = console.admin("POST", "keys", {"team": "vision"})["id"]
    console.admin("POST", "users", {"name": "member-3"})
    console.admin("PUT", "users/member-3/roles", {"role": "member", "team": "vision"})
    console.admin("POST", "teams/vision/projects", {"name": "pilot"})
    console.admin("PUT", "budgets", {"kind": "key", "name": key, "period": "day", "max_cost": 1})
    page = await console.sign_in("auditor", "viewer", org="north")
    # The crawl reads each page's links without drawing it, which would take several times as long.
    seen, waiting, own = set(), ["/console/"], ("/console/people/auditor", "/console/alerts")
    while waiting:
        forms, links = await page.evaluate(CONTENTS, path := waiting.pop())
        assert forms == 0, path
        for link in links:
            # Their own pages are left out: anyone may make tokens for themselves, and turn off their mail.
            if (route := resolve(link).url_name) not in seen and link not in own:
                seen.add(route)
                waiting.append(link)
    assert seen >= {"org", "team", "team-people", "person", "key", "budget", "audit"}
    await page.goto("/console/teams/vision")
    await expect(page.get_by_role("link", name="pilot")).to_be_visible()
    await expect(page.locator("main .btn")).to_have_count(0)


async def test_axe_finds_nothing_serious_and_nothing_overflows_a_phone(console):
    if not AXE.exists():
        pytest.skip(f"axe-core is not installed: npm install --prefix {INSTALLED / 'node'} axe-core@4.14.1")

    async def check():
        await page.evaluate(AXE.read_text())
        for theme, size, rules in LOOKS:
            await page.emulate_media(color_scheme=theme)
            await page.set_viewport_size(size)
            await page.wait_for_selector(f"html[data-bs-theme={theme}]")
            faults.extend((page.url, theme, fault) for fault in await page.evaluate(FAULTS, rules))

    key, faults = console.admin("POST", "keys", {"team": "nlp", "name": "a-long-name-" * 9}), []
    console.admin("PUT", "budgets", {"kind": "key", "name": key["id"], "period": "day", "max_cost": 0.00001})
    request_id = (await console.chat(key["key"])).headers["x-request-id"]
    await eventually(lambda: console.served.admin("GET", f"requests/{request_id}").is_success)
    page = await console.sign_in("gateway-admin", "proxy_admin")
    sections = ["", "fair-share", "playground", "usage", "audit", "sign-in"]
    details = ["teams/nlp", f"requests/{request_id}"]
    for path in [*sections, *details, "new/key?team=nlp"]:
        await page.goto(f"/console/{path}")
        await check()
    await press(page, "Create key")
    await page.locator("#secret").wait_for()
    await check()
    assert not faults, "\n".join(map(str, faults))
