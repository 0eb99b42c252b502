"""Chromium, driven by Playwright's async API: its sync one cannot share a process with async tests."""

import re
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.clock import eventually

# Nothing but loopback resolves, so neither a page nor the browser itself can call out.
ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


@pytest.fixture
async def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("Chromium is not installed: apt-get install chromium")
    async with async_playwright() as playwright:
        launched = await playwright.chromium.launch(executable_path=path, args=ARGUMENTS)
        yield launched
        await launched.close()


async def new_page(browser, **options):
    """A page with cookies of its own. Its `problems` gathers uncaught exceptions and console errors."""
    page = await (await browser.new_context(**options)).new_page()
    page.problems = []
    page.on("pageerror", lambda error: page.problems.append(str(error)))
    page.on("console", lambda message: message.type == "error" and page.problems.append(message.text))
    return page


@pytest.fixture
async def page(browser):
    return await new_page(browser)


async def expect_refused_form(page):
    """Chromium logs the form's status of 400, some time after the click."""
    await eventually(lambda: page.problems)
    assert "400" in page.problems.pop()


async def shown_secret(page):
    """The element can exist a moment before its text has been laid out."""
    await expect(secret := page.locator("#secret")).to_have_text(re.compile(r"\S"), timeout=30_000)
    return await secret.text_content()
