"""Chromium, `serve` and a real OpenID provider."""

import contextlib
import hashlib
import re
import signal
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx
import pytest

from tests.accounts.scim.provider import USER
from tests.support.browser import new_page, shown_secret
from tests.support.clock import eventually
from tests.support.configuration import MASTER_KEY, model, pool, write_config
from tests.support.oidc import REAL_CLIENT_SECRET, real_provider, segment
from tests.support.processes import answers, free_port, running, wait_until
from tests.support.serve import MANAGE, Served

pytestmark = pytest.mark.long

IDENTITY = """
listen = "127.0.0.1:{port}"
sso {{
  issuer             = "{issuer}"
  client_id          = "llmflow"
  client_secret_file = "sso.secret"
  redirect_url       = "{url}/admin/callback"
  scopes             = ["openid", "profile", "email", "groups"]
  role {{
    value = "lab-nlp"
    role  = "member"
    team  = "nlp"
  }}
}}
jwt {{
  issuer   = "{issuer}"
  audience = "llmflow"
  map {{
    value = "lab-nlp"
    team  = "nlp"
  }}
}}
scim {{ token_file = "master.key" }}
"""

POST = """async ([path, headers, body]) => {
    const response = await fetch(path, {method: "POST", headers, body: JSON.stringify(body)});
    return [response.status, await response.json()];
}"""


@pytest.fixture
def served(tmp_path, engine):
    port, log = free_port(), tmp_path / "serve.log"
    url = f"http://127.0.0.1:{port}"
    (tmp_path / "sso.secret").write_text(REAL_CLIENT_SECRET)
    with contextlib.ExitStack() as stack:
        issuer = stack.enter_context(real_provider(tmp_path / "provider.log", f"{url}/admin/callback"))
        identity = IDENTITY.format(port=port, issuer=issuer, url=url)
        path = write_config(tmp_path, pool(), model(engine.url), identity)
        process = stack.enter_context(running([*MANAGE, "serve", "-c", path], log))
        wait_until(lambda: answers(f"{url}/healthz"), process, log)
        served = Served(path, process, log, url)
        served.issuer = issuer
        yield served


async def sign_in(page, url, name):
    await page.goto(url)
    await page.get_by_role("link", name="Sign in with your institution").click()
    return await sign_in_at_provider(page, name)


async def sign_in_at_provider(page, name):
    await page.fill("[name=login]", name)
    await page.fill("[name=password]", "any")
    await page.get_by_role("button", name="Sign-in").click()
    return await consent(page)


async def consent(page):
    async with page.expect_response(lambda response: "/admin/callback?" in response.url) as callback:
        await page.get_by_role("button", name="Continue").click()
    return await callback.value


async def tokens_for_a_program(page, served, client):
    """Another client's code flow, in a browser that the provider knows. The gateway spurns its callback."""
    verifier = "v" * 64
    common = {"client_id": "public", "redirect_uri": f"{served.url}/admin/callback", "resource": served.url}
    challenge = {"code_challenge": segment(hashlib.sha256(verifier.encode()).digest())}
    query = {"response_type": "code", "scope": "openid inference", "code_challenge_method": "S256"}
    await page.goto(f"{served.issuer}/auth?{urlencode(common | challenge | query)}")
    code = dict(parse_qsl(urlsplit((await consent(page)).url).query))["code"]
    form = common | {"grant_type": "authorization_code", "code": code, "code_verifier": verifier}
    return (await client.post(f"{served.issuer}/token", data=form)).raise_for_status().json()


async def models_status(served, token):
    async with httpx.AsyncClient(trust_env=False, timeout=30) as client:
        bearer = {"authorization": f"Bearer {token}"}
        return (await client.get(f"{served.url}/v1/models", headers=bearer)).status_code


async def who(page):
    session = await page.evaluate("fetch('/admin/session').then((response) => response.json())")
    return session["user"], session["method"], [held["role"] for held in session["roles"]]


async def operators_page(browser, served):
    page = await new_page(browser)
    await page.goto(f"{served.url}/console/")
    await page.fill("[name=secret]", MASTER_KEY)
    await page.keyboard.press("Enter")
    await page.get_by_role("heading", name="Overview").wait_for()
    return page


async def test_people_sign_in_call_a_model_and_sign_out(served, browser, page):
    await sign_in(page, f"{served.url}/console/keys", "ada")
    await page.wait_for_url(f"{served.url}/console/keys")
    await page.get_by_role("link", name="New key").wait_for()
    session = await page.evaluate("fetch('/admin/session').then((response) => response.json())")
    assert (session["user"], session["roles"]) == ("ada", [{"role": "member", "org": None, "team": "nlp"}])
    assert "llmflow" not in await page.evaluate("document.cookie")

    headers = {"content-type": "application/json"}
    assert (await page.evaluate(POST, ["/admin/keys", headers, {"team": "nlp"}]))[0] == 403
    headers["x-csrf-token"] = session["csrf_token"]
    assert (await page.evaluate(POST, ["/admin/keys", headers, {"team": "nlp"}]))[0] == 201

    async with httpx.AsyncClient(trust_env=False, timeout=30) as client:
        tokens = await tokens_for_a_program(page, served, client)
        chat = {"model": "chat", "messages": [{"role": "user", "content": "Hello"}]}
        for kind, status in [("access_token", 200), ("id_token", 401)]:
            bearer = {"authorization": f"Bearer {tokens[kind]}"}
            reply = await client.post(f"{served.url}/v1/chat/completions", json=chat, headers=bearer)
            assert reply.status_code == status
    keys = served.admin("GET", "keys").json()["data"]
    assert sorted((key["id"][:4], key["owner"]) for key in keys) == [("jwt-", "ada"), ("key-", "ada")]

    await page.goto(f"{served.url}/console/people/ada")
    await page.get_by_text(f"at {served.issuer}").wait_for()
    await page.get_by_role("button", name="Sign out").click()
    sign_out = page.get_by_role("link", name="Sign out of your institution too")
    id_token = dict(parse_qsl(urlsplit(await sign_out.get_attribute("href")).query))["id_token_hint"]
    assert await models_status(served, id_token) == 401
    await sign_out.click()
    await page.get_by_role("button", name="Yes, sign me out").click()
    await page.get_by_role("heading", name="Sign-out Success").wait_for()
    assert (await page.goto(f"{served.url}/admin/session")).status == 401

    # As if through a TLS proxy. Chromium keeps Secure cookies on loopback, and holds them to their prefix.
    guest = await new_page(browser, extra_http_headers={"x-forwarded-proto": "https"})
    assert (await sign_in(guest, f"{served.url}/console/", "guest")).status == 403
    await guest.get_by_text("knows you as guest, but you have no role").wait_for()
    assert not [problem for problem in guest.problems if "Content Security Policy" in problem]
    assert "__Host-llmflow-login" in [cookie["name"] for cookie in await guest.context.cookies()]
    log = served.log.read_text()
    assert not any(
        secret in log for secret in (REAL_CLIENT_SECRET, tokens["access_token"], tokens["id_token"])
    )


async def test_a_sign_in_or_a_push_needs_proof_to_become_an_existing_person(served, browser):
    """One test, since starting the provider and the gateway takes longer than any part."""
    operator = await operators_page(browser, served)
    await a_push_does_not_adopt_a_member_who_chose_the_same_name(served, browser, operator)
    await an_account_made_by_hand_needs_proof(served, browser, operator)
    await an_address_that_was_chosen_as_a_name_needs_confirming(served, browser, operator)
    assert operator.problems == []


async def an_address_that_was_chosen_as_a_name_needs_confirming(served, browser, operator):
    def give_role():
        role = {"role": "team_admin", "team": "nlp"}
        return served.admin("PUT", "users/dean@north.example/roles", role).status_code

    await sign_in(await new_page(browser), f"{served.url}/console/", "student-2/dean@north.example")
    assert give_role() == 409
    await operator.goto(f"{served.url}/console/people/dean@north.example")
    await operator.get_by_role("link", name="confirms the name").click()
    await operator.get_by_role("button", name="Confirm name").click()
    await operator.get_by_text("is confirmed").wait_for()
    assert give_role() == 200


async def an_account_made_by_hand_needs_proof(served, browser, operator):
    console = f"{served.url}/console/"
    for name in ("root", "kay@north.example", "lin"):
        served.admin("POST", "users", {"name": name})
        served.admin("PUT", f"users/{name}/roles", {"role": "proxy_admin"})
    stranger, root, kay, lin = [await new_page(browser) for _ in range(4)]
    assert (await sign_in(stranger, console, "guest-1/ROOT")).status == 403
    async with httpx.AsyncClient(trust_env=False, timeout=30) as client:
        token = (await tokens_for_a_program(stranger, served, client))["access_token"]
    assert await models_status(served, token) == 401

    assert (await sign_in(root, console, "guest-2/root/root@north.example")).status == 403
    code = re.search(r"link-\w+", await root.get_by_text("a name alone").inner_text())[0]
    await operator.goto(console)
    await operator.get_by_role("link", name="2 link requests wait").click()
    await operator.get_by_role("link", name=code).click()
    await operator.get_by_role("button", name="Same person").click()
    await operator.get_by_text("Nobody is waiting").wait_for()
    await root.get_by_role("link", name="Try again").click()
    await root.wait_for_url(console)
    assert await who(root) == ("root", "sso", ["proxy_admin"])

    await sign_in(kay, console, "guest-3/kay/kay@north.example")
    await kay.wait_for_url(console)
    assert await who(kay) == ("kay@north.example", "sso", ["proxy_admin"])

    await operator.goto(f"{console}people/lin/link")
    await operator.get_by_role("button", name="Create link").click()
    await lin.goto(await shown_secret(operator))
    await lin.get_by_role("button", name="Sign in").click()
    await lin.get_by_role("link", name="Connect your institution's account").click()
    await sign_in_at_provider(lin, "guest-4/lin")
    await lin.wait_for_url(console)
    assert await who(lin) == ("lin", "sso", ["proxy_admin"])


async def a_push_does_not_adopt_a_member_who_chose_the_same_name(served, browser, operator):
    def push():
        user = {"userName": "prof", "externalId": "00u9", "emails": [{"value": "prof@north.example"}]}
        bearer, url = {"authorization": f"Bearer {MASTER_KEY}"}, f"{served.url}/scim/v2/Users"
        return httpx.post(
            url, json={"schemas": [USER], **user}, headers=bearer, trust_env=False, timeout=30
        ).status_code

    page = await new_page(browser)
    await sign_in(page, f"{served.url}/console/", "student/prof/student@north.example")
    await page.wait_for_url(f"{served.url}/console/")
    assert push() == 409
    await operator.goto(f"{served.url}/console/people/prof")
    await operator.get_by_role("link", name="SCIM brought this name").click()
    for address in ("student@north.example", "prof@north.example"):
        await operator.get_by_text(address, exact=True).wait_for()
    await operator.get_by_role("button", name="Someone else").click()
    await operator.get_by_text("The person here is now prof+1").wait_for()
    assert (push(), await who(page)) == (201, ("prof+1", "sso", ["member"]))


async def test_a_key_follows_the_group_that_it_rests_on(served, browser, page):
    await sign_in(page, f"{served.url}/console/new/key", "ada")
    await page.get_by_role("button", name="Create key").click()
    key = await shown_secret(page)
    assert await models_status(served, key) == 200
    await page.goto(f"{served.url}/console/keys/{served.admin('GET', 'keys').json()['data'][0]['id']}")
    await page.get_by_text("unless its owner signs in").wait_for()

    for method, signed_in, called in [("PUT", 403, 403), ("DELETE", 302, 200)]:
        httpx.request(method, f"{served.issuer}/left/ada", trust_env=False).raise_for_status()
        assert (await sign_in(await new_page(browser), f"{served.url}/console/", "ada")).status == signed_in
        assert await models_status(served, key) == called

    served.config_path.write_text(served.config_path.read_text().replace('"lab-nlp"', '"another-lab"'))
    served.process.send_signal(signal.SIGHUP)
    await eventually(lambda: "reloaded" in served.log.read_text())
    assert await models_status(served, key) == 403
    assert served.admin("GET", "keys").json()["data"][0]["suspended_for"] == "no_role"
