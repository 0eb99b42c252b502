"""An admin corrects a wrong price in Chromium, and the console's reports keep to what is so."""

import csv
import signal
import time
from decimal import Decimal
from pathlib import Path

import pytest
from playwright.async_api import expect

from tests.e2e.test_console import AXE, FAULTS, Console, follow, press
from tests.support.billing import billing
from tests.support.browser import browser  # noqa: F401 - a fixture.
from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.engine import answer

pytestmark = pytest.mark.long


async def rows_downloaded(page, click):
    async with page.expect_download() as started:
        await click(page, "Download CSV")
    download = await started.value
    text = Path(await download.path()).read_text("utf-8-sig")
    return download.suggested_filename, list(csv.DictReader(text.splitlines()))


async def check(page, name):
    await page.evaluate(AXE.read_text())
    assert await page.evaluate(FAULTS, None) == [], name


async def test_an_admin_corrects_a_price_that_was_ten_times_too_high(serve, engine, browser):  # noqa: F811
    engine.reply = answer(prompt=0, completion=1000)
    wrong = model(engine.url).replace("output_per_mtok = 10", "output_per_mtok = 10000")
    # It is about noon there, so no day ends during the test.
    served = serve(pool(), wrong, billing(zone=f"Etc/GMT{time.gmtime().tm_hour - 12:+}"))
    console, key = Console(served, browser), served.new_key()
    console.admin("PUT", "budgets", {"kind": "team", "name": "nlp", "period": "month", "max_cost": 20})
    assert [(await console.chat(key, max_tokens=1000)).status_code for _ in range(3)] == [200, 200, 429]
    served.config_path.write_text(served.config_path.read_text().replace("= 10000", "= 1000"))
    served.process.send_signal(signal.SIGHUP)
    await eventually(lambda: "reloaded" in served.log.read_text())

    page = await console.sign_in("treasurer", "proxy_admin")
    for link in ("Statements", "Adjustments", "Reprice usage", "Everyone's usage"):
        await follow(page, link)
    today = await page.get_by_label("First day").input_value()
    await page.get_by_label("Reason").fill("Output cost ten times too much")
    await press(page, "Preview")
    await expect(page.get_by_label("Preview")).to_contain_text("-45.00 EUR")
    await check(page, "preview")
    await press(page, "Make this adjustment")
    await expect(page.get_by_role("status")).to_have_text("The adjustment is made.")
    for link in ("Adjustments", "Reprice usage", "Everyone's usage"):
        await follow(page, link)
    await page.get_by_label("Reason").fill("Again")
    await press(page, "Preview")
    await expect(page.get_by_role("status")).to_contain_text("nothing to correct")

    await follow(page, "Budgets")
    await expect(page.locator(".gauge")).to_contain_text("2 of 20")
    assert console.admin("GET", "budgets")["data"][0]["spent"] == 2
    await follow(page, "Usage")
    await expect(page.locator("tbody tr")).to_contain_text(["-18"])
    await expect(page.locator(".totals")).to_contain_text("5.00 EUR")
    await check(page, "usage")
    await page.get_by_label("First day").fill("2020-01-01")
    name, (row,) = await rows_downloaded(page, press)
    assert (name, row["amount"], row["adjusted_amount"]) == (
        f"usage-2020-01-01-to-{today}.csv",
        "5.00",
        "-45.00",
    )
    await follow(page, "Statements")
    await check(page, "statements")
    await follow(page, "north")
    await expect(page.locator("tr.total")).to_contain_text("5.00 EUR")
    await expect(
        page.get_by_role("heading", name="Adjustment: Output cost ten times too much")
    ).to_be_visible()
    await check(page, "statement")
    _, lines = await rows_downloaded(page, follow)
    assert [(line["kind"], Decimal(line["amount"])) for line in lines[:2]] == [
        ("usage", 50),
        ("adjustment", -45),
    ]
    await page.emulate_media(media="print", color_scheme="dark")
    await page.set_viewport_size({"width": 680, "height": 1000})
    await expect(page.get_by_role("navigation", name="Sections")).to_be_hidden()
    assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert (await console.chat(key, max_tokens=1000)).status_code == 200
    assert page.problems == []


async def test_the_live_page_owns_up_to_a_frozen_gateway_and_leads_to_sign_in(serve, engine, browser):  # noqa: F811
    served = serve(pool(), model(engine.url))
    page = await Console(served, browser).sign_in("watcher", "proxy_viewer")
    await follow(page, "Fair share")
    await expect(page.get_by_role("status")).to_have_text("Live")
    served.process.send_signal(signal.SIGSTOP)
    try:
        await expect(page.get_by_role("status")).to_contain_text("Not live since")
        # The session ends while there is no socket to say so: the next one is refused with no reason.
        await page.context.clear_cookies()
        await expect(page.get_by_role("status")).to_contain_text("reconnecting")
    finally:
        served.process.send_signal(signal.SIGCONT)
    await expect(page.get_by_label("Admin token")).to_be_visible()
