"""`data_dir` on a small tmpfs or, where none may be mounted, a limit on the size of the gateway's files."""

import contextlib
import resource
import subprocess

import httpx
import pytest

from tests.support.configuration import MASTER_KEY
from tests.support.serve import manage, serving


@contextlib.contextmanager
def small_disk(folder):
    """Says whether it could be mounted."""
    folder.mkdir(parents=True)
    mounting = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder], capture_output=True)
    try:
        yield mounting.returncode == 0
    finally:
        if mounting.returncode == 0:
            subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def is_mounted(tmp_path):
    with small_disk(tmp_path / "data") as is_mounted:
        yield is_mounted


def limit_files(process=0):
    # Less than SQLite's `-shm` file, and more than the test's log.
    resource.prlimit(process, resource.RLIMIT_FSIZE, (16_000, resource.RLIM_INFINITY))


@pytest.mark.long
def test_on_a_full_disk_reading_goes_on_and_the_log_and_commands_say_why_writing_does_not(
    is_mounted, tmp_path
):
    with serving(tmp_path) as served, httpx.Client(base_url=served.url, trust_env=False) as browser:
        served.admin("POST", "users", {"name": "ann"}).raise_for_status()
        token = served.admin("POST", "users/ann/tokens", {}).json()["token"]
        assert browser.post("/console/sign-in", data={"secret": MASTER_KEY}).is_redirect
        if is_mounted:
            with contextlib.suppress(OSError):
                (tmp_path / "data/filler").write_bytes(bytes(8 << 20))
        else:
            limit_files(served.process.pid)
        options = {"preexec_fn": None if is_mounted else limit_files}

        # The first few may fit into room that SQLite has already.
        assert any(served.admin("POST", "users", {"name": f"u{n}"}).status_code == 503 for n in range(200))
        assert "the disk is full" in served.log.read_text()
        assert browser.get("/admin/keys", headers={"authorization": f"Bearer {token}"}).status_code == 200
        for page in ("", "people", "usage", "requests", "budgets", "models", "audit"):
            assert browser.get(f"/console/{page}").status_code == 200, page
        period = ["--from", "2026-01-01", "--to", "2026-02-01"]
        assert manage("export", *period, "-c", served.config_path, **options).returncode == 0
        assert "the disk is full" in manage("login-link", "-c", served.config_path, **options).stderr
