"""llmflow as an operator installs it. It takes minutes, so `.ci/package` runs it and `make test` does not."""

import asyncio
import contextlib
import os
import re
import shutil
import tempfile
from pathlib import Path

import httpx
import pytest

from tests.deploy.programs import ROOT, output
from tests.support import tutorial
from tests.support.configuration import model
from tests.support.gateway import CHAT
from tests.support.processes import running, wait_until
from tests.support.redis import running_redis

PYTHONS = ["3.11", "3.12", "3.13"]
# Root could write anywhere, whatever the permissions say.
UNPRIVILEGED = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}


@contextlib.contextmanager
def public_folder():
    """Another user cannot enter pytest's own folders."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


def pip(environment, *arguments):
    output(environment / "bin/python", "-m", "pip", "--quiet", *arguments, timeout=800)


@pytest.fixture(scope="module", params=PYTHONS)
def environment(request):
    with public_folder() as folder:
        python = f"python={request.param}"
        output(
            "micromamba", "create", "-qy", "-p", folder / "python", "-c", "conda-forge", python, timeout=800
        )
        output(folder / "python/bin/python", "-m", "venv", folder / "venv")
        yield folder / "venv"


def wheel(environment, folder):
    pip(environment, "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    (built,) = folder.glob("llmflow-*.whl")
    return built


def repository(environment, folder):
    return f"git+{ROOT.as_uri()}"


@contextlib.contextmanager
def installed(environment, source):
    pip(environment, "install", "--constraint", ROOT / "requirements.txt", source)
    output("chmod", "-R", "a-w", environment)
    try:
        yield environment / "bin/llmflow"
    finally:
        output("chmod", "-R", "u+w", environment)
        pip(environment, "uninstall", "--yes", "llmflow")


@pytest.fixture
def operator():
    """How to run a command as someone with no home, in an empty folder that is all they can write to."""
    with public_folder() as folder:
        if UNPRIVILEGED:
            shutil.chown(folder, UNPRIVILEGED["user"])
        variables = {"PATH": os.defpath, "HOME": "/nonexistent", "TMPDIR": str(folder)}
        yield {"cwd": folder, "env": variables, **UNPRIVILEGED}


def extend_configuration(folder, *parts, **files):
    for name, text in files.items():
        (folder / name).write_text(text)
    with (folder / "gateway.hcl").open("a") as file:
        file.write("\n".join(parts) + "\n")


def serve_and_use(llmflow, operator):
    folder = operator["cwd"]
    master_key, log = (folder / "secrets/master.key").read_text().strip(), folder / "serve.log"
    log.write_bytes(b"")
    with running([llmflow, "serve"], log, **operator) as process:
        url = wait_until(lambda: re.search(r"listening on (\S+)", log.read_text()), process, log)[1]
        with httpx.Client(base_url=url, trust_env=False, timeout=60, follow_redirects=True) as client:
            ask_the_model(client, master_key)
            open_the_console(client, master_key)
    assert (process.returncode, "ERROR" in log.read_text()) == (0, False), log.read_text()


def ask_the_model(client, master_key):
    made = client.post("/admin/keys", json={"team": "default"}, headers=bearer(master_key)).raise_for_status()
    answer = client.post("/v1/chat/completions", json=CHAT, headers=bearer(made.json()["key"]))
    assert answer.raise_for_status().json()["choices"][0]["message"]["content"] == "Hello"


def bearer(secret):
    return {"authorization": f"Bearer {secret}"}


def open_the_console(client, master_key):
    page = client.post("/console/sign-in", data={"secret": master_key}).raise_for_status()
    assert page.url.path == "/console/"
    assets = set(re.findall(r'"(/console/static/[^"#]+)', page.text))
    assert assets
    for asset in assets:
        name = httpx.URL(asset).path.removeprefix("/console/")
        assert client.get(asset).content == (ROOT / name).read_bytes(), name


def assert_nothing_is_missing(environment):
    """A script or a template that no page above happened to need."""
    (packages,) = environment.glob("lib/python3.*/site-packages")
    homes = {"templates": packages / "llmflow", "static": packages / "llmflow"}
    homes |= dict.fromkeys(["llmflow", "accounts", "budgets", "fairshare", "proxy"], packages)
    names = output("git", "ls-files", *homes, cwd=ROOT).splitlines()
    assert [name for name in names if not (homes[name.partition("/")[0]] / name).exists()] == []


@pytest.mark.parametrize("source", [wheel, repository])
async def test_it_runs_alone_and_with_workers(environment, source, operator, engine, postgres, tmp_path):
    folder = operator["cwd"]
    with installed(environment, source(environment, tmp_path)) as llmflow:
        assert_nothing_is_missing(environment)
        output(llmflow, "init", "--listen", "127.0.0.1:0", **operator)
        extend_configuration(folder, model(engine.url), **{"engine.key": "test-key"})
        await asyncio.to_thread(serve_and_use, llmflow, operator)

        with running_redis(tmp_path / "redis") as redis:
            stores = 'store {\nkind = "postgres"\ndsn_file = "dsn"\n}', 'redis { url_file = "redis" }'
            extend_configuration(folder, "workers = 2", *stores, dsn=postgres.new_database(), redis=redis.url)
            await asyncio.to_thread(serve_and_use, llmflow, operator)


def test_the_tutorial_works_from_a_new_clone(tmp_path):
    output("git", "clone", "--quiet", ROOT, tmp_path / "llmflow")
    tutorial.follow(tmp_path / "llmflow")
