"""Chromium runs batches on what `make run` starts, with nothing set up."""

import json
import os
import re

import httpx
import pytest
from playwright.async_api import expect

from tests.e2e.batches.site import SECRET, as_file, files_holding
from tests.e2e.test_console import AXE, FAULTS, LOOKS, follow, press
from tests.support.browser import browser, new_page  # noqa: F401 - a fixture.
from tests.support.processes import free_port, running, wait_until
from tests.support.serve import MANAGE

pytestmark = pytest.mark.long

LINES, NAME = 24, "<b>a-long-name-" + "of-a-study-" * 8 + "é.jsonl"
BODY = {"model": "simulated", "messages": [{"role": "user", "content": SECRET}], "max_tokens": 4}
# With spaces after each line, to pass the size above which Django writes an upload to a temporary file.
CONTENT = as_file({f"q{number}": BODY for number in range(LINES)}).replace(b"\n", b" " * 2**17 + b"\r\n")

expect.set_options(timeout=60_000)


class Quickstart:
    def __init__(self, folder, page, url):
        self.folder, self.page, self.faults = folder, page, []
        master_key = (folder / ".run/secrets/master.key").read_text().strip()
        headers = {"authorization": f"Bearer {master_key}"}
        self.admin = httpx.Client(base_url=f"{url}/admin", headers=headers, trust_env=False, timeout=60)

    def set_budget(self, gpu_hours):
        (key,) = self.admin.get("keys").json()["data"]
        budget = {"kind": "key", "name": key["id"], "period": "month", "max_cost": gpu_hours}
        self.admin.put("budgets", json=budget).raise_for_status()

    async def choose(self, content):
        await self.page.get_by_label("Sections").get_by_role("link", name="Batches").click()
        await self.page.get_by_role("link", name="New batch").click()
        await self.page.get_by_label("File").set_input_files(
            {"name": NAME, "mimeType": "", "buffer": content}
        )

    async def check_looks(self):
        await self.page.evaluate(AXE.read_text())
        for theme, size, rules in reversed(LOOKS):
            await self.page.emulate_media(color_scheme=theme)
            await self.page.set_viewport_size(size)
            await self.page.wait_for_selector(f"html[data-bs-theme={theme}]")
            self.faults += [(self.page.url, theme, each) for each in await self.page.evaluate(FAULTS, rules)]

    async def download(self, link):
        async with self.page.expect_download() as started:
            await follow(self.page, link)
        return (await (await started.value).path()).read_bytes()

    async def shows(self, part, text):
        await expect(self.page.locator(f"[data-{part}]")).to_contain_text(text)


@pytest.fixture
async def quickstart(browser, tmp_path):  # noqa: F811
    if not AXE.exists():
        pytest.skip("axe-core is not installed: run tests/real/install")
    log, address = tmp_path / "log", f"127.0.0.1:{free_port()}"
    # So that a temporary file would be found too.
    options = {"cwd": tmp_path, "env": os.environ | {"TMPDIR": str(tmp_path)}}
    with running([*MANAGE, "quickstart", "--listen", address], log, **options) as process:
        link = wait_until(lambda: re.search(r"Console: +(\S+)\n", log.read_text()), process, log)[1]
        page = await new_page(browser, reduced_motion="reduce")
        await page.goto(link)
        await page.get_by_role("button").click()
        started = Quickstart(tmp_path, page, f"http://{address}")
        with started.admin:
            yield started
    assert "Traceback" not in log.read_text()


async def a_bad_file_is_refused_with_its_line_numbers(quickstart):
    page, line = quickstart.page, as_file({"same": BODY})
    await quickstart.choose(line + b"\n" + line + b'{"custom_id": \n')
    await press(page, "Upload and run")
    await quickstart.shows("state", "Refused")
    await expect(page.locator("dt:text('Line 3') + dd")).to_contain_text('Line 1 has the same "custom_id"')
    await expect(page.locator("dt:text('Line 4') + dd")).to_contain_text("JSON")
    await quickstart.check_looks()


async def an_upload_shows_its_progress(quickstart):
    page = quickstart.page
    await quickstart.choose(CONTENT)
    network = await page.context.new_cdp_session(page)
    unlimited = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": -1}
    await network.send("Network.enable")
    await network.send("Network.emulateNetworkConditions", unlimited | {"uploadThroughput": 20_000})
    await page.get_by_role("button", name="Upload and run").dblclick()
    await expect(page.get_by_text(re.compile(r"0\.\d of 3\.0 MB"))).to_be_visible()
    await quickstart.check_looks()
    await network.send("Network.emulateNetworkConditions", unlimited)
    await expect(page.get_by_role("heading", name=NAME)).to_be_visible()


async def test_a_batch_is_uploaded_waits_goes_on_and_is_downloaded_and_another_is_cancelled(quickstart):
    page = quickstart.page
    await a_bad_file_is_refused_with_its_line_numbers(quickstart)

    quickstart.set_budget(0.02)
    await an_upload_shows_its_progress(quickstart)
    await quickstart.shows("note", "budget")
    await quickstart.shows("cost", "so far, and about")
    await quickstart.check_looks()
    assert files_holding(quickstart.folder, SECRET, "of-a-study") == []
    quickstart.set_budget(100)
    await quickstart.shows("state", "Completed")
    answers = map(json.loads, (await quickstart.download("Download answers")).splitlines())
    assert sorted(each["custom_id"] for each in answers) == sorted(f"q{number}" for number in range(LINES))
    assert await quickstart.download("Download the input") == CONTENT
    await quickstart.check_looks()

    quickstart.set_budget(0)
    await quickstart.choose(as_file({"late": BODY}))
    await press(page, "Upload and run")
    await quickstart.shows("state", "Waiting")
    await follow(page, "Cancel batch")
    await press(page, "Cancel batch")
    await quickstart.shows("state", "Cancelled")
    assert json.loads(await quickstart.download("Download errors"))["error"]["code"] == "batch_cancelled"

    await page.get_by_label("Sections").get_by_role("link", name="Batches").click()
    await expect(page.locator("tbody .pill")).to_have_text(["Cancelled", "Completed", "Refused"])
    await quickstart.check_looks()
    assert (quickstart.faults, page.problems) == ([], [])
    assert files_holding(quickstart.folder, SECRET, "of-a-study") == []
