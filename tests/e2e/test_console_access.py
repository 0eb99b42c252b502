"""Chromium suspends keys and sees people off, and the gateway does what each page said."""

import pytest
from playwright.async_api import expect

from tests.e2e.test_console import browser, console, follow, press, served  # noqa: F401 - fixtures.
from tests.support.browser import expect_refused_form, shown_secret


async def create_key(page, name, belongs_to=None):
    await page.goto("/console/new/key?team=nlp")
    await page.get_by_label("Name", exact=True).fill(name)
    if belongs_to:
        await page.get_by_label("Belongs to").select_option(belongs_to)
    await press(page, "Create key")
    return await shown_secret(page)


@pytest.mark.long
async def test_a_key_is_suspended_and_resumed_and_its_maker_leaves(console):  # noqa: F811
    async def statuses(*keys):
        return [(await console.chat(key)).status_code for key in keys]

    lead = await console.sign_in("lead", "team_admin", team="nlp")
    root = await console.sign_in("root", "proxy_admin")
    own, shared = await create_key(lead, "notebook"), await create_key(lead, "shared", "team")

    await root.goto("/console/keys")
    await follow(root, "notebook")
    await follow(root, "Edit")
    await root.get_by_label("Requests a minute").fill("0")
    await press(root, "Save")
    await expect_refused_form(root)
    await follow(root, "Suspend this key instead")
    await root.get_by_label("Note").fill("Runaway loop")
    await press(root, "Suspend key")
    await expect(root.locator("[data-why]")).to_have_text(
        "It was suspended by a gateway admin. Note: Runaway loop"
    )
    assert await statuses(own, shared) == [403, 200]
    await lead.goto(root.url)
    await expect(lead.get_by_role("link", name="Resume")).to_have_count(0)
    await follow(root, "Resume")
    await press(root, "Resume key")
    await expect(root.get_by_text("The key is resumed.")).to_be_visible()
    assert await statuses(own) == [200]

    await root.goto("/console/people/lead")
    await follow(root, "Remove team_admin on nlp")
    await expect(root.get_by_text("It suspends 1 key of theirs")).to_be_visible()
    await expect(root.get_by_role("link", name="Rotate shared")).to_be_visible()
    await press(root, "Remove role")
    await expect(root.get_by_role("link", name="shared")).to_be_visible()
    assert await statuses(own, shared) == [403, 200]
    await root.goto("/console/")
    await expect(root.get_by_text("1 key is known to a former admin")).to_be_visible()

    console.admin("PUT", "users/lead/roles", {"role": "proxy_admin"})
    await lead.goto("/console/people/root/new-token")
    await lead.get_by_label("Name").fill("spare")
    await press(lead, "Create token")
    await expect(lead.locator("#secret")).to_be_visible()
    await root.goto("/console/people/root")
    await expect(root.get_by_text("Made by lead")).to_be_visible()
    await root.goto("/console/people/lead/disable")
    await expect(root.get_by_text("1 admin token that they made for others: spare of root")).to_be_visible()
    await press(root, "Disable person")
    await follow(root, "Rotate shared")
    await press(root, "Rotate key")
    rotated = await shown_secret(root)
    assert await statuses(own, shared, rotated) == [401, 401, 200]
    assert console.admin("GET", "users/root/tokens")["data"][-1]["revoked_at"]
