"""Chromium goes through the People pages with names as directories hold them."""

import csv
from datetime import UTC, datetime, timedelta

import pytest
from playwright.async_api import expect

from tests.e2e.test_console import browser, console, follow, press, served  # noqa: F401 - fixtures.
from tests.support.clock import eventually

# A name, and a word that should find it.
NAMES = {
    "o'neil@example.org": "O'NEIL",
    "Zoë.Núñez": "NU\u0301N\u0303EZ",
    "a_example.org#EXT#@t.example": "#ext#",
    "NORTH\\kay": "north\\",
    "अनिल शर्मा": "शर्मा",
    "=1&lt{{x}}?%41": "&lt",
}


@pytest.mark.long
async def test_people_are_made_found_added_renamed_and_counted_under_any_name(console):  # noqa: F811
    page = await console.sign_in("root", "proxy_admin")
    heading = page.get_by_role("heading", level=1)
    for name in NAMES:
        await page.goto("/console/new/person")
        await page.get_by_label("Name").fill(name)
        await press(page, "Create person")
        await expect(heading).to_contain_text(name)

    await page.goto("/console/teams/nlp/add-people")
    await page.get_by_label("People", exact=True).fill("\n".join(name.upper() for name in NAMES))
    await page.get_by_label("Role").select_option("member")
    await press(page, "Preview")
    await press(page, "Confirm")
    await expect(page.get_by_text(f"{len(NAMES)} people added.")).to_be_visible()

    for name, word in NAMES.items():
        key = console.admin("POST", "keys", {"team": "nlp", "owner": name})
        assert (await console.chat(key["key"])).status_code == 200
        await page.goto("/console/people")
        await page.get_by_role("searchbox").fill(word)
        await expect(page.locator("tbody tr")).to_have_count(1)
        await follow(page, name)
        await expect(heading).to_contain_text(name)
        # The page's own search asks for the page's address again.
        await page.get_by_role("searchbox").fill("no such key")
        await expect(page.get_by_role("link", name=key["id"])).to_have_count(0)
        await follow(page, "Rename")
        await expect(page.get_by_label("Name")).to_have_value(name)
        await page.get_by_label("Name").fill(f"{name}é")
        await press(page, "Rename")
        await expect(heading).to_contain_text(f"{name}é")
    assert page.problems == []

    def reported():
        today = datetime.now(UTC).date()
        days = f"from={today - timedelta(days=1)}&to={today + timedelta(days=2)}"
        report = console.served.admin("GET", f"spend?{days}&group_by=user&format=csv").raise_for_status()
        return {row["user"] for row in csv.DictReader(report.text.splitlines())}

    as_cells = {f"'{name}é" if name.startswith("=") else f"{name}é" for name in NAMES}
    await eventually(lambda: reported() == as_cells)
