"""The real nginx ends TLS in front of a gateway that has neither `public_url` nor `trusted_proxies`."""

from types import SimpleNamespace

import httpx
import pytest

from tests.deploy.programs import program
from tests.deploy.test_nginx import nginx
from tests.support.browser import browser, new_page  # noqa: F401
from tests.support.configuration import MASTER_KEY
from tests.support.processes import free_port
from tests.support.serve import serving

pytestmark = pytest.mark.long

# What is left passes on every path, with only Host and X-Forwarded-For.
BARE = {"location = /metrics": "location = /unused", "proxy_set_header X-Forwarded-Proto $scheme;": ""}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    program("nginx")
    folder, tls_port = tmp_path_factory.mktemp("nginx"), free_port()
    with serving(folder) as served, nginx(folder, served.port, free_port(), tls_port, BARE):
        yield SimpleNamespace(served=served, url=f"https://127.0.0.1:{tls_port}")


def get(url, secret=None):
    headers = {"authorization": f"Bearer {secret}"} if secret else {}
    return httpx.get(url, headers=headers, verify=False, trust_env=False, timeout=30)


def test_metrics_are_refused_through_the_proxy_and_served_directly(site):
    assert [get(f"{url}/metrics").status_code for url in (site.url, site.served.url)] == [403, 200]
    assert site.served.log.read_text().count("trusted_proxies") == 1


def test_health_checks_and_inference_still_pass_through_it(site):
    assert get(f"{site.url}/healthz").json() == {"status": "ok"}
    assert get(f"{site.url}/v1/models", site.served.new_key()).status_code == 200


def test_the_next_page_of_a_listing_is_on_https(site):
    assert get(f"{site.url}/admin/teams?limit=1", MASTER_KEY).json()["next"].startswith(site.url)


@pytest.mark.parametrize("tls", [True, False])
async def test_the_sessions_cookie_is_secure_exactly_when_the_browser_uses_tls(site, browser, tls):  # noqa: F811
    page, url = await new_page(browser, ignore_https_errors=True), site.url if tls else site.served.url

    async def session_cookies():
        cookies = await page.context.cookies()
        return [(cookie["name"], cookie["secure"]) for cookie in cookies if "session" in cookie["name"]]

    await page.goto(f"{url}/console/new/key?team=nlp")
    await page.fill("[name=secret]", MASTER_KEY)
    await page.keyboard.press("Enter")
    await page.get_by_role("button", name="Create key").click()
    await page.locator("#secret").wait_for()
    assert await session_cookies() == [("__Host-llmflow-session" if tls else "llmflow-session", tls)]
    assert f"curl {url}/v1/" in await page.content()
    await page.get_by_role("button", name="Sign out").click()
    await page.get_by_role("heading", name="Signed out").wait_for()
    assert await session_cookies() == []
