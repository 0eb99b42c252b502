"""`manage.py` in a process of its own, as an operator runs it."""

import contextlib
import csv
import io
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.configuration import MASTER_KEY, write_config
from tests.support.processes import running, wait_until

MANAGE = [sys.executable, str(Path(__file__).parent.parent.parent / "manage.py")]


def manage(*arguments, **options):
    return subprocess.run(
        [*MANAGE, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options
    )


class Served:
    def __init__(self, config_path, process, log, url):
        self.config_path, self.process, self.log, self.url = config_path, process, log, url
        self.port = httpx.URL(url).port

    def admin(self, method, path, body=None):
        headers = {"authorization": f"Bearer {MASTER_KEY}"}
        return httpx.request(
            method, f"{self.url}/admin/{path}", json=body, headers=headers, trust_env=False, timeout=30
        )

    def new_key(self, team="nlp", **fields):
        return self.admin("POST", "keys", {"team": team, **fields}).raise_for_status().json()["key"]

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def export(self, group_by="org,team"):
        period = ["--from", "2000-01-01", "--to", "2100-01-01"]
        done = manage("export", "-c", self.config_path, *period, "--group-by", group_by)
        assert done.returncode == 0, done.stderr
        return list(csv.DictReader(io.StringIO(done.stdout)))


@contextlib.contextmanager
def serving(folder, *parts, command=MANAGE, **options):
    """Runs `serve` on a free port, with the base configuration plus the given HCL."""
    path = write_config(folder, 'listen = "127.0.0.1:0"', *parts, **options)
    log = folder / "serve.log"
    log.write_bytes(b"")
    with running([*command, "serve", "-c", path], log) as process:
        listening = wait_until(
            lambda: re.search(r"listening on (http://[\d.:]+)", log.read_text()), process, log
        )
        yield Served(path, process, log, listening[1])


@pytest.fixture
def serve(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *parts, folder=tmp_path, **options: stack.enter_context(
            serving(folder, *parts, **options)
        )
