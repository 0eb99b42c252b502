"""Chromium, `serve`, two real OpenID providers and a real SMTP server: from invitation to offboarding."""

import contextlib
from datetime import UTC, datetime, timedelta

import pytest
from playwright.async_api import expect

from tests.e2e.identity.test_real_provider import sign_in_at_provider
from tests.e2e.test_console import Console, follow, press
from tests.support.browser import new_page, shown_secret
from tests.support.clock import eventually
from tests.support.configuration import model, pool, write_config
from tests.support.mail import Relay
from tests.support.oidc import REAL_CLIENT_SECRET, real_provider
from tests.support.processes import answers, free_port, running, wait_until
from tests.support.serve import MANAGE, Served

pytestmark = pytest.mark.long

ORG = """
org "{org}" {{
  share   = 0.5
  domains = ["{org}.example"]
  team "{team}" {{}}
  sso {{
    issuer             = "{issuer}"
    client_id          = "llmflow"
    client_secret_file = "sso.secret"
    redirect_url       = "{url}/admin/callback"
    scopes             = ["openid", "profile", "email", "groups"]
    role {{
      value = "lab-nlp"
      {role}
    }}
  }}
}}
"""
# Whoever is in the provider's group is a team's admin at north, and the organisation's at south.
ORGS = [
    {"org": "north", "team": "nlp", "role": 'role = "team_admin"\nteam = "nlp"'},
    {"org": "south", "team": "chem", "role": 'role = "org_admin"\norg = "south"'},
]
ADA, KAY, GUEST = "ada@north.example", "kay@south.example", "visitor@elsewhere.example"


@pytest.fixture
def console(tmp_path, engine, browser):
    port, log = free_port(), tmp_path / "serve.log"
    url = f"http://127.0.0.1:{port}"
    (tmp_path / "sso.secret").write_text(REAL_CLIENT_SECRET)
    parts = [f'listen = "127.0.0.1:{port}"', pool(), model(engine.url)]
    with contextlib.ExitStack() as stack:
        for org in ORGS:
            provider = real_provider(tmp_path / f"{org['org']}.log", f"{url}/admin/callback")
            parts.append(ORG.format(**org, issuer=stack.enter_context(provider), url=url))
        relay = stack.enter_context(Relay().running())
        base = 'master_key_file = "master.key"\ncache_salt_key_file = "salt.key"'
        path = write_config(tmp_path, *parts, relay.block, base=base)
        process = stack.enter_context(running([*MANAGE, "serve", "-c", path], log))
        wait_until(lambda: answers(f"{url}/healthz"), process, log)
        console = Console(Served(path, process, log, url), browser)
        console.relay = relay
        yield console
    assert "Traceback" not in log.read_text()


async def through_provider(page, org, subject, address):
    await follow(page, f"Sign in with {org}")
    await sign_in_at_provider(page, f"{subject}/{address}/{address}")


async def new_key(page, team):
    await page.goto(f"/console/new/key?team={team}")
    await press(page, "Create key")
    return await shown_secret(page)


async def test_people_of_two_institutions_are_invited_get_keys_expire_and_are_offboarded(console, browser):
    errors = []

    async def visit(path="/"):
        page = await new_page(browser, base_url=console.url)
        page.on("console", lambda message: message.type == "error" and errors.append(message))
        await page.goto(path)
        return page

    async def statuses():
        return [(await console.chat(key)).status_code for key in keys]

    async def mailed(address, number=1):
        await eventually(lambda: len(console.relay.links_to(address)) == number)
        return console.relay.links_to(address)[-1]

    await through_provider(lead := await visit(), "north", "s1", "lead@north.example")
    await lead.goto("/console/teams/nlp/add-people")
    await lead.get_by_label("People", exact=True).fill(f"To: King, Ada <{ADA}>; {GUEST}; nobody@north")
    await lead.get_by_label("Last day").fill("2999-06-30")
    await press(lead, "Preview")
    await expect(lead.get_by_text("2 people to invite, 1 entry left out.")).to_be_visible()
    await press(lead, "Confirm")
    await expect(lead.get_by_role("link", name="2 invitations")).to_be_visible()

    await through_provider(head := await visit(), "south", "s1", "head@south.example")
    await head.goto("/console/teams/chem/add-people")
    file = {
        "name": "class.csv",
        "mimeType": "text/csv",
        "buffer": f"\ufeffName;E-mail\r\nKay;{KAY}\r\n".encode(),
    }
    await head.get_by_label("CSV file").set_input_files(file)
    await press(head, "Preview")
    await press(head, "Confirm")
    await expect(head.get_by_text("1 person invited.")).to_be_visible()

    # South's provider vouches for the address that north invited, and gains nothing by it.
    await through_provider(impostor := await visit(), "south", "guest2", ADA)
    await expect(impostor.get_by_text("no role")).to_be_visible()

    await follow(ada := await visit(await mailed(ADA)), "Sign in with your institution")
    await through_provider(ada, "north", "guest1", ADA)
    await expect(ada.get_by_role("link", name="nlp", exact=True)).to_be_visible()
    await through_provider(kay := await visit(), "south", "guest1", KAY)
    await press(guest := await visit(await mailed(GUEST)), "Accept")
    await expect(guest.get_by_text("You have joined nlp.")).to_be_visible()

    await (guest := await visit()).get_by_text("Invited as a guest?").click()
    await guest.get_by_label("Guest's address").fill(GUEST)
    await press(guest, "Mail me a link")
    await guest.goto(await mailed(GUEST, 2))
    await press(guest, "Sign in")
    await expect(guest.get_by_role("heading", name="Overview")).to_be_visible()

    keys = [await new_key(ada, "nlp"), await new_key(kay, "chem"), await new_key(guest, "nlp")]
    assert await statuses() == [200, 200, 200]
    await lead.goto("/console/teams/nlp/people")
    await expect(lead.get_by_role("row", name=f"{ADA} Member An admin 30 Jun 2999")).to_be_visible()
    await expect(lead.get_by_role("row", name="Team admin A group at their provider")).to_be_visible()

    soon = (datetime.now(UTC) + timedelta(seconds=5)).isoformat()
    console.admin("PUT", f"users/{ADA}/roles", {"role": "member", "team": "nlp", "ends_at": soon})
    await eventually(lambda: console.admin("GET", f"users/{ADA}/roles")["data"] == [])
    assert await statuses() == [403, 200, 200]

    await head.goto(f"/console/people/{KAY}")
    await follow(head, "Offboard")
    await press(head, "Offboard")
    await expect(head.get_by_text("is offboarded from south")).to_be_visible()
    assert await statuses() == [403, 401, 200]
    await head.goto("/console/teams/chem/add-people")
    await head.get_by_label("People", exact=True).fill(KAY)
    await press(head, "Preview")
    await expect(head.get_by_text("They were offboarded from south.")).to_be_visible()
    # The providers' own pages miss a font and an icon, and the impostor's sign-in is refused.
    ours = [each for each in errors if each.location["url"].startswith(console.url)]
    assert [(each.location["url"], each.text) for each in ours if each.page != impostor] == []
