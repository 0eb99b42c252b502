"""What the console says of a limit, in Chromium, is what the gateway then does."""

import pytest
from playwright.async_api import expect

from tests.e2e.test_console import browser, console, press, served  # noqa: F401 - fixtures.
from tests.support.browser import expect_refused_form

pytestmark = pytest.mark.long


async def test_a_lead_sees_and_ends_exceptions_and_cannot_lift_what_is_set_above(console):  # noqa: F811
    lead = await console.sign_in("lead", "team_admin", team="nlp")
    head = await console.sign_in("head", "org_admin", org="north")
    console.admin("POST", "users", {"name": "ada"})
    console.admin("PUT", "users/ada/roles", {"role": "member", "team": "nlp"})
    key = console.admin("POST", "keys", {"team": "nlp", "owner": "ada", "name": "notebook"})

    async def save(page, path, label, text):
        await page.goto(f"/console/{path}")
        await page.get_by_label(label).fill(text)
        await press(page, "Save")

    await save(lead, f"keys/{key['id']}/edit", "Requests a minute", "30")
    await save(lead, "teams/nlp/member-limits", "Requests a minute", "2")
    await expect(lead.get_by_text("1 key stays above them.")).to_be_visible()
    await lead.goto(f"/console/keys/{key['id']}")
    await expect(lead.get_by_text("An exception to the members' limits")).to_be_visible()
    await save(head, "teams/nlp/member-limits", "Tokens a minute", "90000")
    await lead.goto(f"/console/keys/{key['id']}/edit")
    await expect(lead.get_by_text("Empty gives the members' limit of 2.")).to_be_visible()
    await lead.goto("/console/teams/nlp/member-limits")
    await expect(lead.locator("[data-granted]")).to_contain_text("notebook of ada")
    await lead.get_by_label("Keys that an admin has allowed more").select_option("end")
    await press(lead, "Save")
    await expect(lead.get_by_text("The members' limits are saved.", exact=True)).to_be_visible()
    assert [(await console.chat(key["key"])).status_code for _ in range(3)] == [200, 200, 429]

    await save(head, "teams/nlp/allowlist", "Networks", "192.0.2.0/24")
    await save(lead, "teams/nlp/allowlist", "Networks", "")
    await expect(lead.locator(".error")).to_contain_text("allows only 192.0.2.0/24")
    # Chromium reports the refused form's status.
    await expect_refused_form(lead)
    assert (await console.chat(key["key"])).status_code == 403
    await head.goto("/console/teams/nlp/models")
    await head.get_by_label("chat").check()
    await press(head, "Save")
    await lead.goto("/console/teams/nlp/models")
    await expect(lead.get_by_text("An admin of its organisation allows only chat.")).to_be_visible()


async def test_a_lead_can_lower_a_budget_from_above_and_is_offered_no_way_to_lift_it(console):  # noqa: F811
    lead = await console.sign_in("tutor", "team_admin", team="chem")
    key = console.admin("POST", "keys", {"team": "chem"})
    console.admin("PUT", "budgets", {"kind": "key", "name": key["id"], "period": "day", "max_cost": 2})
    await lead.goto(f"/console/keys/{key['id']}")
    await lead.locator("a[href^='/console/budgets/']").first.click()
    await expect(lead.get_by_text("A gateway admin allows at most 2 GPU-hours a day.")).to_be_visible()
    for lifting in ("Raise for a while", "Remove budget"):
        await expect(lead.get_by_role("link", name=lifting)).to_have_count(0)
    await lead.get_by_role("link", name="Edit").click()
    await lead.locator("[name=max_cost]").fill("3")
    await press(lead, "Save")
    await expect(lead.locator(".error")).to_contain_text("not lift it")
    await expect_refused_form(lead)
    await lead.locator("[name=max_cost]").fill("0")
    await press(lead, "Save")
    await expect(lead.get_by_text("The budget is changed.")).to_be_visible()
    assert (await console.chat(key["key"])).status_code == 429


async def test_rotating_again_says_which_secret_will_stop(console):  # noqa: F811
    lead = await console.sign_in("chemist", "team_admin", team="chem")
    key = console.admin("POST", "keys", {"team": "chem"})
    await lead.goto(f"/console/keys/{key['id']}/rotate")
    console.admin("POST", f"keys/{key['id']}/rotate", {"grace_period": "168h"})
    await press(lead, "Rotate key")
    await expect(lead.get_by_text("was to work until")).to_be_visible()
    assert (await console.chat(key["key"])).status_code == 200
    await press(lead, "Rotate key")
    await expect(lead.get_by_role("heading", name="The new secret is ready")).to_be_visible()
    assert (await console.chat(key["key"])).status_code == 401
