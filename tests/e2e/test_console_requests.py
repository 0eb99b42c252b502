"""Chromium finds past requests, as someone would whose job was slow."""

import csv
from datetime import UTC, datetime, timedelta

import pytest
from aiohttp import web
from playwright.async_api import expect

from tests.e2e.test_console import AXE, FAULTS, browser, console, follow, press, served  # noqa: F401
from tests.support.clock import eventually
from tests.support.engine import usage

pytestmark = pytest.mark.long


async def answer(request):
    return web.json_response({"id": "chatcmpl-Zq9", "choices": [], "usage": usage(10, 3)})


async def test_a_lead_finds_a_members_requests_by_time_and_by_an_answers_id(console):  # noqa: F811
    console.engine.reply = answer
    page = await console.sign_in("nlp-lead", "team_admin", team="nlp")
    own = console.admin("POST", "keys", {"team": "nlp", "owner": "nlp-lead", "rpm": 1})["key"]
    others = console.admin("POST", "keys", {"team": "chem"})["key"]
    calls = [await console.chat(key) for key in (own, own, others)]
    assert [call.status_code for call in calls] == [200, 429, 200]
    await eventually(lambda: len(console.admin("GET", "requests")["data"]) == len(calls))

    await follow(page, "Requests")
    await page.get_by_label("Before (UTC)").fill("2020-03-01T14:30")
    await expect(page.get_by_text("Nothing matches")).to_be_visible()
    await page.get_by_label("Person", exact=True).fill("nlp-lead")
    await page.get_by_label("Before (UTC)").fill(f"{datetime.now(UTC) + timedelta(minutes=5):%Y-%m-%dT%H:%M}")
    await expect(page.get_by_text("1 ended with rate_limit_exceeded.")).to_be_visible()
    async with page.expect_download() as started:
        await follow(page, "Download CSV")
    rows = csv.DictReader((await (await started.value).path()).read_text("utf-8-sig").splitlines())
    assert {row["id"] for row in rows} == {call.headers["x-request-id"] for call in calls[:2]}

    await page.evaluate(AXE.read_text())
    for width in (1280, 360):
        await page.set_viewport_size({"width": width, "height": 800})
        assert await page.evaluate(FAULTS, None) == []

    await page.get_by_label("Why was this slow or refused?").fill(calls[0].json()["id"])
    await press(page, "Explain")
    await expect(page.get_by_text(calls[0].headers["x-request-id"])).to_be_visible()
