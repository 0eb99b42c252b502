"""Chromium, `serve` and a real OpenID provider."""

import contextlib
import hashlib
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx
import pytest

from tests.support.browser import new_page
from tests.support.configuration import model, pool, write_config
from tests.support.oidc import REAL_CLIENT_SECRET, real_provider, segment
from tests.support.processes import answers, free_port, running, wait_until
from tests.support.serve import MANAGE, Served

IDENTITY = """
listen = "127.0.0.1:{port}"
sso {{
  issuer             = "{issuer}"
  client_id          = "llmflow"
  client_secret_file = "sso.secret"
  redirect_url       = "{url}/admin/callback"
  scopes             = ["openid", "profile", "groups"]
  role {{
    value = "lab-nlp"
    role  = "member"
    team  = "nlp"
  }}
}}
jwt {{
  issuer   = "{issuer}"
  audience = "llmflow"
  type     = "at+jwt"
  map {{
    value = "lab-nlp"
    team  = "nlp"
  }}
}}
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
    await page.get_by_role("link", name="Sign out of your institution too").click()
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
