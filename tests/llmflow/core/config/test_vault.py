"""The real Vault: its mounts, its tokens, and what stands in front of it."""

import asyncio
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from prometheus_client import REGISTRY

from llmflow.core.config import vault as api
from llmflow.core.config.secret_references import vault_reference
from llmflow.core.config.secrets import SecretError, read_secret, write_secret
from llmflow.core.config.vault_cache import VaultCache
from llmflow.core.vault_token import TokenRenewal
from llmflow.doctor.dependencies import check_vault
from tests.support import vault as support
from tests.support.clock import Clock, eventually

vault, vault_server = support.vault, support.vault_server


@pytest.fixture(scope="module")
def root(vault_server):
    headers = {"x-vault-token": support.ROOT_TOKEN}
    with httpx.Client(base_url=f"{vault_server}/v1", headers=headers, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture
def front(vault, root, monkeypatch):
    """A proxy at Vault's address. It gives the answers in this list first, where None hangs up."""
    answers = []

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.rfile.read(int(self.headers.get("content-length", 0)))
            if answers:
                answer = answers.pop(0)
            else:
                headers = {"content-type": self.headers.get("content-type", "")}
                real = root.request(
                    self.command, self.path.removeprefix("/v1"), content=sent, headers=headers
                )
                answer = real.status_code, real.text
            if answer:
                self.send_response_only(answer[0])
                self.end_headers()
                self.wfile.write(answer[1].encode())

        do_DELETE = do_PATCH = do_POST = do_GET

    monkeypatch.setattr(api, "PAUSE_SECONDS", [0 for _ in api.PAUSE_SECONDS])
    vault.put("app", key="first")
    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        vault.url = f"http://127.0.0.1:{server.server_port}"
        yield answers
        server.shutdown()


def use_token(root, vault, **terms):
    made = root.post("auth/token/create", json={"policies": ["default"], **terms}).json()["auth"]
    vault.token_file.write_text(made["client_token"])
    return {"token": made["client_token"]}


def failures():
    return REGISTRY.get_sample_value("llmflow_vault_failures_total")


@pytest.mark.parametrize("answer", [*((status, '{"errors":[]}') for status in (412, 429, 502, 503)), None])
def test_a_passing_fault_is_tried_again_a_few_times(vault, front, configure, answer):
    active, before = configure(vault.block()), failures()
    front += [answer] * 3
    assert read_secret(vault_reference(vault.reference("app#key")), active) == "first"
    front += [answer] * 5
    with pytest.raises(SecretError):
        read_secret(vault_reference(vault.reference("app#key?version=1")), active)
    assert (len(front), failures() - before) == (1, 1)


@pytest.mark.parametrize(
    "answer",
    [(404, "404 page not found"), (404, '{"message":"no route"}'), (200, "<h1>Back soon</h1>"), (200, "{}")],
)
def test_a_proxys_page_neither_drops_a_secret_nor_passes_for_a_write(vault, front, configure, answer):
    active, reference = configure(vault.block(ttl="1ns")), vault_reference(vault.reference("app#key"))
    read_secret(reference, active)
    front += [answer] * 9
    assert read_secret(reference, active) == "first"
    with pytest.raises(SecretError, match="is not Vault's"):
        write_secret(reference, "second", active)
    front.clear()
    vault.call("DELETE", "app")
    with pytest.raises(SecretError, match="no such secret"):
        read_secret(reference, active)


def test_a_mount_with_a_slash_is_found_by_a_token_that_may_use_only_that(vault, root, configure):
    root.post("sys/mounts/teams/hpc", json={"type": "kv-v2"}).raise_for_status()
    policy = 'path "teams/hpc/data/app" { capabilities = ["create", "read", "patch"] }'
    root.put("sys/policies/acl/hpc", json={"policy": policy}).raise_for_status()
    use_token(root, vault, policies=["hpc"])
    # A new mount takes a moment to set itself up.
    deadline = time.monotonic() + 30
    while root.get("teams/hpc/data/app").status_code != 404:
        assert time.monotonic() < deadline
    active, reference = configure(vault.block()), vault_reference("vault:teams/hpc/app#k")
    write_secret(reference, "value", active)
    assert read_secret(reference, active) == "value"
    with pytest.raises(SecretError, match='leave out "data/"'):
        read_secret(vault_reference("vault:teams/hpc/data/app#k"), active)


def test_a_path_as_a_policy_spells_it_and_an_old_mount_are_explained(vault, root, configure):
    root.post("sys/mounts/old", json={"type": "kv"}).raise_for_status()
    for written, said in [("secret/data/app", 'leave out "data/"'), ("old/app", "not KV version 2")]:
        with pytest.raises(SecretError, match=said):
            read_secret(vault_reference(f"vault:{written}#k"), configure(vault.block()))


async def test_a_running_gateway_renews_its_token(vault, root, start_gateway):
    token = use_token(root, vault, period="1h")
    await start_gateway(vault.block())
    await eventually(lambda: "last_renewal" in root.post("auth/token/lookup", json=token).json()["data"])
    await eventually(lambda: REGISTRY.get_sample_value("llmflow_vault_token_expiry_time") > time.time())


async def test_a_short_token_is_renewed_sooner_and_a_refused_one_is_logged_once(
    vault, root, configure, caplog
):
    token, job = use_token(root, vault, period="30s"), TokenRenewal().job
    configure(vault.block())
    await job.run_once()
    assert job.pause <= 10
    root.post("auth/token/revoke", json=token)
    for _ in range(2):
        await job.run_once()
    assert caplog.text.count("was not renewed") == 1


@pytest.mark.parametrize(
    ("terms", "verdict", "said"),
    [
        ({"policies": ["root"]}, "ok", "never ends"),
        ({"period": "1h"}, "ok", "keeps renewing"),
        ({}, "warning", "only up to its maximum"),
        ({"ttl": "60h", "renewable": False}, "warning", "has 2 days, "),
        ({"policies": ["none"], "no_default_policy": True}, "warning", "lacks the policy"),
    ],
)
def test_doctor_says_how_long_the_token_lasts(vault, root, configure, terms, verdict, said):
    use_token(root, vault, **terms)
    (finding,) = check_vault(configure(vault.block()))
    assert (finding.verdict, said in finding.message) == (verdict, True), finding


async def test_only_one_thread_waits_for_a_slow_vault():
    cache, asked, answered = VaultCache(clock := Clock()), threading.Event(), threading.Event()
    cache.get("name", lambda: "old", 60)
    clock.advance(61)
    slow = asyncio.create_task(
        asyncio.to_thread(cache.get, "name", lambda: asked.set() or (answered.wait(30) and "new"), 60)
    )
    await eventually(asked.is_set)
    assert await asyncio.to_thread(cache.get, "name", lambda: "other", 60) == "old"
    answered.set()
    assert await slow == "new"
