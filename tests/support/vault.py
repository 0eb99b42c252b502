"""A real Vault in development mode, with KV v2 at secret/."""

import contextlib
import os
import shutil
import uuid

import httpx
import pytest

from tests.support.processes import answers, free_port, running, wait_until
from tests.support.real import INSTALLED

ROOT_TOKEN = "test-root"


class Vault:
    """One test's folder in it."""

    def __init__(self, url, token_file):
        self.url, self.token_file, self.folder = url, token_file, uuid.uuid4().hex
        token_file.write_text(ROOT_TOKEN)

    def block(self, ttl="5m", extra=""):
        where = f'address = "{self.url}"\ntoken_file = "{self.token_file}"'
        return f'vault {{\n{where}\ncache_ttl = "{ttl}"\n{extra}\n}}\n'

    def reference(self, path):
        return f"vault:secret/{self.folder}/{path}"

    def call(self, method, path, **options):
        url = f"{self.url}/v1/secret/data/{self.folder}/{path}"
        headers = {"x-vault-token": ROOT_TOKEN}
        return httpx.request(
            method, url, headers=headers, trust_env=False, verify=False, timeout=60, **options
        )

    def put(self, path, **fields):
        self.call("POST", path, json={"data": fields}).raise_for_status()

    def get(self, path):
        return self.call("GET", path).json()["data"]["data"]


@contextlib.contextmanager
def development_server(folder, tls=False):
    """With TLS, it leaves the certificate of an authority of its own in `folder`, as vault-ca.pem."""
    if not (program := shutil.which(INSTALLED / "vault/bin/vault") or shutil.which("vault")):
        pytest.skip(f"Vault is not installed: put conda-forge's vault in {INSTALLED / 'vault'}")
    address, log = f"127.0.0.1:{free_port()}", folder / "log"
    options = [f"-dev-listen-address={address}", f"-dev-root-token-id={ROOT_TOKEN}", "-dev-no-store-token"]
    options += ["-dev-tls", f"-dev-tls-cert-dir={folder}"] if tls else []
    environment = {**os.environ, "CHECKPOINT_DISABLE": "1"}
    with running([program, "server", "-dev", *options], log, env=environment) as process:
        url = f"{'https' if tls else 'http'}://{address}"
        wait_until(lambda: "Root Token" in log.read_text() and answers(f"{url}/v1/sys/health"), process, log)
        yield url


@pytest.fixture(scope="session")
def vault_server(tmp_path_factory):
    with development_server(tmp_path_factory.mktemp("vault")) as url:
        yield url


@pytest.fixture
def vault(vault_server, tmp_path):
    return Vault(vault_server, tmp_path / "vault.token")
