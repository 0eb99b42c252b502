"""Asking for more, in Chromium, with a served gateway and a real SMTP server."""

import re
import sqlite3

import httpx
import pytest
from playwright.async_api import expect

from tests.e2e.test_console import Console, browser, follow, press  # noqa: F401 - a fixture.
from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.mail import Relay

pytestmark = pytest.mark.long

BILLING = 'billing {\ncurrency = "EUR"\nper_gpu_hour = 2.5\ntime_zone = "Europe/Paris"\n}'


@pytest.fixture
def relay():
    with Relay().running() as running:
        yield running


def give_addresses(folder):
    """As an invitation or an identity provider would have."""
    with sqlite3.connect(next(folder.rglob("*.sqlite3"))) as database:
        database.execute(
            "INSERT INTO accounts_address (user_id, address, source, proven_at) "
            "SELECT id, name || '@lab.example', 'mail', created_at FROM accounts_user"
        )
    database.close()


async def test_a_refused_member_asks_the_lead_approves_and_the_next_call_works(
    serve,
    engine,
    relay,
    browser,  # noqa: F811
    tmp_path,
):
    async def path_mailed(to, words):
        def found():
            mails = (mail for address, mail in relay.received if address == f"{to}@lab.example")
            return next((mail.get_content() for mail in mails if words in mail["Subject"]), None)

        return re.search(r"/console/budget\S+", await eventually(found))[0]

    served = serve(pool(), model(engine.url), relay.block, BILLING, 'budget_refresh = "200ms"')
    console = Console(served, browser)
    lead = await console.sign_in("lead", "team_admin", team="nlp")
    member = await console.sign_in("ada", "member", team="nlp")
    give_addresses(tmp_path)
    key = served.new_key(owner="ada")
    await lead.goto("/console/teams/nlp")
    await follow(lead, "Budget each member")
    await lead.locator("[name=max_cost]").fill("0.00001")
    await press(lead, "Set budget")
    await expect(lead.get_by_text("1 person so far")).to_be_visible()
    console.admin("PUT", "budgets", {"kind": "team", "name": "nlp", "period": "month", "max_cost": 0.001})

    assert (await console.chat(key)).status_code == 200
    refused = await console.chat(key)
    assert refused.status_code == 429 and "/console/ask" in refused.json()["error"]["message"]
    await member.goto(await path_mailed("ada", "is spent"))
    await expect(member.get_by_role("link", name="Ask for more")).to_be_visible()
    request_id = refused.headers["x-request-id"]
    await eventually(lambda: served.admin("GET", f"requests/{request_id}").is_success)
    await member.goto(f"/console/requests/{request_id}")
    await follow(member, "Ask for more")
    await member.locator("[data-budget=user]").get_by_role("link", name="Ask for more").click()
    await member.get_by_label("Extra").fill("4")
    await member.get_by_label("Reason").fill("The thesis is due on Friday.")
    await press(member, "Send request")
    await expect(member.get_by_text("Your request has gone to lead.")).to_be_visible()

    await lead.goto("/console/")
    await expect(lead.get_by_text("ada asks for 4 GPU-hours (10.00 EUR) more")).to_be_visible()
    await lead.goto(await path_mailed("lead", "ada asks for more"))
    await expect(lead.get_by_text("The thesis is due on Friday.")).to_be_visible()
    await lead.get_by_label("Answer").fill("Good luck.")
    await press(lead, "Approve")
    await expect(lead.get_by_text("The request is approved.")).to_be_visible()
    assert (await console.chat(key)).status_code == 200

    await member.goto("/console/")
    await expect(member.get_by_text("Your request for more is approved")).to_be_visible()
    await member.goto(await path_mailed("ada", "is approved"))
    await expect(member.get_by_text("Good luck.")).to_be_visible()
    gauge = r'llmflow_budget_used_fraction\{kind="team",.*org="north",period="month",team="nlp"\} 0\.\d*[1-9]'
    await eventually(lambda: re.search(gauge, httpx.get(f"{served.url}/metrics", trust_env=False).text))
    assert lead.problems == member.problems == []
