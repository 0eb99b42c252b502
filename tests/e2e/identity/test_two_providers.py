"""Chromium, `serve`, and a real OpenID provider for each of two organisations."""

import contextlib
import signal
from types import SimpleNamespace

import pytest

from tests.e2e.identity.test_real_provider import operators_page, sign_in_at_provider, who
from tests.support.browser import new_page, shown_secret
from tests.support.configuration import write_config
from tests.support.oidc import REAL_CLIENT_SECRET, real_provider
from tests.support.processes import answers, free_port, running, wait_until
from tests.support.providers import TOP, sso_block
from tests.support.serve import MANAGE

pytestmark = pytest.mark.long

CLIENT = 'client_secret_file = "sso.secret"\nscopes = ["openid", "profile", "email", "groups"]'


@pytest.fixture
def served(tmp_path):
    port, log = free_port(), tmp_path / "serve.log"
    url, blocks, processes = f"http://127.0.0.1:{port}", [], {}
    callback = f"{url}/admin/callback"
    (tmp_path / "sso.secret").write_text(REAL_CLIENT_SECRET)
    with contextlib.ExitStack() as stack:
        for org, team in {"north": "nlp", "south": "chem"}.items():
            issuer = stack.enter_context(real_provider(tmp_path / f"{org}.log", callback, processes))
            processes[org] = processes[issuer]
            sso = sso_block(issuer, f'value = "lab-nlp"\nrole = "member"\nteam = "{team}"', CLIENT, callback)
            blocks += [
                f'org "{org}" {{\nshare = 0.5\ndomains = ["{org}.example"]\nteam "{team}" {{}}\n{sso}}}'
            ]
        path = write_config(tmp_path, f'listen = "127.0.0.1:{port}"', *blocks, base=TOP)
        process = stack.enter_context(running([*MANAGE, "serve", "-c", path], log))
        wait_until(lambda: answers(f"{url}/healthz"), process, log)
        yield SimpleNamespace(url=url, providers=processes)
        processes["south"].send_signal(signal.SIGCONT)


async def test_one_provider_is_down_and_the_other_signs_people_in(served, browser, page):
    served.providers["south"].send_signal(signal.SIGSTOP)
    souths = await new_page(browser)
    await souths.goto(f"{served.url}/console/")
    await souths.get_by_role("link", name="Sign in with south").click(no_wait_after=True)

    await page.goto(f"{served.url}/console/keys")
    await page.get_by_label("Your e-mail address at your institution").fill("Ada@north.example")
    await page.get_by_role("button", name="Continue").click()
    assert (await sign_in_at_provider(page, "guest-1/visitor")).status == 403
    await page.get_by_role("link", name="Use another account").click()
    await sign_in_at_provider(page, "s-1/ada/ada@north.example")
    await page.get_by_role("heading", name="Overview").wait_for()
    assert await who(page) == ("ada@north", "sso", ["member"])

    await souths.get_by_text("no usable answer from its identity provider").wait_for()
    served.providers["south"].send_signal(signal.SIGCONT)
    # A failed discovery is not repeated for 5 seconds.
    while not await souths.locator("[name=login]").count():
        await souths.wait_for_timeout(1000)
        async with souths.expect_navigation():
            await souths.get_by_role("link", name="Try again").click()
    await sign_in_at_provider(souths, "s-1/ada/ada@north.example")
    await souths.get_by_role("heading", name="Overview").wait_for()
    assert await who(souths) == ("ada@south", "sso", ["member"])

    operator = await operators_page(browser, served)
    await operator.get_by_role("link", name="People", exact=True).click()
    await operator.get_by_role("link", name="Sign-ins").click()
    await operator.get_by_role("row", name="visitor north Sign-in Refused").wait_for()
    await operator.get_by_role("link", name="ada@south").click()
    await operator.get_by_text("chem, as groups has lab-nlp").wait_for()
    await operator.get_by_text("Ignored: not in the domains of south").wait_for()

    await operator.goto(f"{served.url}/console/people/ada@north/link")
    await operator.get_by_role("main").locator("form button").first.click()
    guest = await new_page(browser)
    await guest.goto(await shown_secret(operator))
    await guest.get_by_role("button", name="Sign in").dblclick(delay=20)
    await guest.get_by_role("heading", name="Overview").wait_for()
    assert operator.problems == []
