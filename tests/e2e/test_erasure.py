"""A person is erased on one replica while another streams their answer, and a third has died with records."""

import asyncio
import json

import httpx
import pytest

from budgets.ledger.lines import record_line
from tests.e2e.test_console import press
from tests.llmflow.leavers import searching
from tests.proxy.auth.test_access_tokens import jwt_block
from tests.support.browser import browser, page  # noqa: F401
from tests.support.clock import eventually
from tests.support.gateway import CHAT
from tests.support.installation import installed
from tests.support.oidc import provider  # noqa: F401
from tests.support.serve import manage
from tests.support.usage import record

NAME, ADDRESS, SUBJECT = "zquill", "z.orsted@north.example", "00u7f3k9Xq2LmN"


@pytest.mark.long
async def test_an_erasure_reaches_every_replicas_spool_running_requests_and_redis(tmp_path, provider, page):  # noqa: F811
    claims = {"sub": SUBJECT, "preferred_username": NAME, "email": ADDRESS, "email_verified": True}
    theirs = {"authorization": f"Bearer {provider.token(**claims)}"}
    with installed(tmp_path) as site:
        for name in "ab":
            site.start_replica(name, jwt_block(provider, "rpm = 1000"))
        first, second = site.replicas.values()
        async with httpx.AsyncClient(
            base_url=second.url, headers=theirs, trust_env=False, timeout=60
        ) as client:
            (await client.post("/v1/chat/completions", json=CHAT)).raise_for_status()
            ((key, user_id),) = site.query("SELECT id, owner_id FROM accounts_key")
            needles = [NAME, ADDRESS, SUBJECT, key.removeprefix("jwt-")]
            late = record(key=key, user_id=user_id, cost=5, error_message=f"The budget of {NAME} is spent.")
            damaged = tmp_path / "b/data/spool/old.v2.damaged"
            damaged.write_bytes(record_line(late)[:-9])

            def everywhere():
                found = searching.in_files(tmp_path.glob("?/data/spool/*"), needles)
                found["redis"] = searching.found_in(str(site.redis.client.keys()), needles)
                for (table,) in site.query("SELECT tablename FROM pg_tables WHERE schemaname = 'public'"):
                    found[table] = searching.found_in(str(site.query(f"SELECT * FROM {table}")), needles)
                return {place for place, hits in found.items() if hits}

            first.admin("POST", "users", {"name": "root"})
            first.admin("PUT", "users/root/roles", {"role": "proxy_admin"})
            await page.goto(first.url)
            await page.get_by_label("Admin token").fill(
                first.admin("POST", "users/root/tokens", {}).json()["token"]
            )
            await press(page, "Sign in")
            await page.goto(f"{first.url}/console/people/{NAME}/download")
            async with page.expect_download() as download:
                await press(page, "Download")
            assert (
                json.loads((await (await download.value).path()).read_bytes())["identity"][0]["subject"]
                == SUBJECT
            )
            await page.goto(f"{first.url}/console/people/{NAME}/erase")
            await page.get_by_label("Type their name").fill(NAME)
            head = manage("audit", "verify", "-c", first.config_path).stdout.strip()

            with site.engines_paused():
                running = asyncio.create_task(client.post("/v1/chat/completions", json=CHAT))
                await eventually(lambda: site.redis.held())
                assert everywhere() >= {"redis", damaged.name, "accounts_user", "budgets_rollup"}
                await press(page, "Erase person")
                assert (await running).status_code == 401
            (tmp_path / "a/data/spool/dead.v2.spool").write_bytes(record_line(late))
            assert (await client.post("/v1/chat/completions", json=CHAT)).status_code == 401

        await eventually(lambda: site.query("SELECT 1 FROM accounts_erasure WHERE finished_at IS NOT NULL"))
        await eventually(lambda: not searching.in_files(tmp_path.glob("?/data/spool/*"), needles))
        assert everywhere() == set()
        assert site.query("SELECT count(*) FROM budgets_usagerecord") == [(3,)]
        costs = (
            "SELECT sum(cost) FROM budgets_usagerecord",
            "SELECT sum(cost) FROM budgets_rollup WHERE span = 'day'",
        )
        assert site.query(costs[0]) == site.query(costs[1])
        assert manage("audit", "verify", "-c", first.config_path, "--head", head).returncode == 0
    assert page.problems == []
