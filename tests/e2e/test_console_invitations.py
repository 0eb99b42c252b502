"""With no relay, a lead downloads the links in Chromium and passes them on."""

import csv

import pytest
from playwright.async_api import expect

from tests.e2e.test_console import browser, console, follow, press, served  # noqa: F401
from tests.support.browser import new_page


@pytest.mark.long
async def test_a_lead_downloads_the_links_and_a_student_comes_in_by_one(console, browser):  # noqa: F811
    lead = await console.sign_in("lead", "team_admin", team="nlp")
    await lead.goto("/console/teams/nlp/add-people")
    await lead.get_by_label("People", exact=True).fill(
        "Name\tEmail\nOne\tone@lab.example\nTwo\ttwo@lab.example"
    )
    for button in ("Preview", "Change the list", "Preview", "Confirm"):
        await press(lead, button)
    async with lead.expect_download() as download:
        await follow(lead, "Download as CSV")
    rows = list(csv.DictReader((await (await download.value).path()).read_text("utf-8-sig").splitlines()))
    assert [row["email"] for row in rows] == ["one@lab.example", "two@lab.example"]
    await (student := await new_page(browser)).goto(rows[0]["link"])
    await student.get_by_role("button", name="Accept").dblclick()
    await expect(student.get_by_role("link", name="one@lab.example")).to_be_visible()
    await lead.reload()
    await expect(lead.locator("tbody tr")).to_have_count(1)
