"""The steps of docs/guides/operator/backup.md, as an operator takes them."""

import shutil
import sys
from types import SimpleNamespace

import httpx
import pytest

from tests.support.configuration import ROTATION, model, pool, write_config
from tests.support.databases import POSTGRES
from tests.support.gateway import CHAT
from tests.support.processes import answers, free_port, running, wait_until
from tests.support.serve import manage, serving

pytestmark = pytest.mark.long

LISTINGS = ["users", "users/ann/roles", "teams/nlp/projects", "allowlists", "budgets", "audit"]
SPEND = "spend?from=2000-01-01&to=2100-01-01&group_by=org,project,user,key,tag"


def chat(served, key):
    headers = {"authorization": f"Bearer {key}"}
    reply = httpx.post(
        f"{served.url}/v1/chat/completions", json=CHAT, headers=headers, trust_env=False, timeout=60
    )
    return reply.raise_for_status().headers["x-request-id"]


def state(served, request_id):
    paths = [*LISTINGS, SPEND, f"requests/{request_id}"]
    found = {path: served.admin("GET", path).raise_for_status().json() for path in paths}
    return found | {
        "keys": [key | {"last_used_at": None} for key in served.admin("GET", "keys").json()["data"]]
    }


def fill(served):
    """Returns a key that has been used, and that request's ID."""

    def change(method, path, **body):
        return served.admin(method, path, body).raise_for_status().json()

    change("POST", "users", name="ann")
    change("PUT", "users/ann/roles", role="member", team="nlp")
    change("POST", "teams/nlp/projects", name="parser")
    change("PUT", "allowlists", kind="team", name="nlp", cidrs=["127.0.0.0/8"])
    change("PUT", "budgets", kind="user", name="nlp/ann", period="month", max_cost=5)
    key = change("POST", "keys", team="nlp", project="parser", owner="ann", tags=["a"], name="Génie\t\\N")
    target = "vault:secret/keys/nlp/app#key"
    change("PUT", f"keys/{key['id']}/rotation", every="720h", grace_period="90m", target=target)
    request_id = chat(served, key["key"])
    while served.admin("GET", f"requests/{request_id}").status_code == 404:
        pass
    return key["key"], request_id


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    port, log = free_port(), tmp_path_factory.mktemp("engine") / "log"
    with running([sys.executable, "-m", "tests.benchmarks.rig.upstream", port], log) as process:
        wait_until(lambda: answers(f"http://127.0.0.1:{port}/health"), process, log)
        yield pool() + model(f"http://127.0.0.1:{port}") + ROTATION


@pytest.fixture(scope="module")
def backup(tmp_path_factory, cluster):
    """Of an installation on SQLite, taken while it ran."""
    folder, file = tmp_path_factory.mktemp("original"), tmp_path_factory.mktemp("backup") / "llmflow.zip"
    with serving(folder, cluster) as served:
        key, request_id = fill(served)
        done = manage("backup", file, "-c", served.config_path)
        assert done.returncode == 0, done.stderr
        assert "in use" in manage("restore", file, "--overwrite", "-c", served.config_path).stderr
        found = state(served, request_id)
    return SimpleNamespace(
        file=file,
        folder=folder / "data",
        key=key,
        request_id=request_id,
        head=done.stdout.strip(),
        state=found,
    )


def check_whole(served, backup):
    assert state(served, backup.request_id) == backup.state
    # New rows must not be given the numbers of old ones.
    assert served.admin("POST", "users", {"name": "bob"}).status_code == 201
    chat(served, backup.key)
    assert served.stop() == 0
    assert [row["requests"] for row in served.export()] == ["2"]
    assert manage("audit", "verify", "-c", served.config_path, "--head", backup.head).returncode == 0


@pytest.fixture
def moving(backup, postgres, tmp_path):
    """The configuration of a stopped installation that now names an empty PostgreSQL."""
    shutil.copytree(backup.folder, tmp_path / "data")
    (tmp_path / "dsn").write_text(postgres.new_database())
    return write_config(tmp_path, POSTGRES)


def test_a_backup_of_a_running_sqlite_restores_whole(backup, cluster, serve, tmp_path):
    assert (
        manage("restore", backup.file, "--exact", "-c", write_config(tmp_path)).stdout.strip() == backup.head
    )
    check_whole(serve(cluster), backup)


def test_an_installation_moves_to_postgres_and_is_backed_up_and_restored_there(
    moving, backup, cluster, serve, postgres, tmp_path
):
    done = manage("import-sqlite", "-c", moving)
    assert (done.returncode, done.stdout.strip()) == (0, backup.head), done.stderr
    assert "already" in manage("import-sqlite", "-c", moving).stderr
    assert manage("backup", tmp_path / "llmflow.zip", "-c", moving).stdout.strip() == backup.head
    (tmp_path / "dsn").write_text(postgres.new_database())
    assert manage("restore", tmp_path / "llmflow.zip", "--exact", "-c", moving).stdout.strip() == backup.head
    check_whole(serve(cluster, POSTGRES), backup)


def test_a_move_without_the_secret_key_copies_nothing_and_can_be_made_again(moving, backup, tmp_path):
    (tmp_path / "data/secret.key").unlink()
    refused = manage("import-sqlite", "-c", moving)
    assert refused.returncode == 1 and "secret key" in refused.stderr.splitlines()[-1]
    assert not (tmp_path / "data/secret.key").exists()
    shutil.copy(backup.folder / "secret.key", tmp_path / "data")
    assert manage("import-sqlite", "-c", moving).returncode == 0


def test_a_running_installation_is_not_moved(moving, serve):
    serve()
    refused = manage("import-sqlite", "-c", write_config(moving.parent, POSTGRES))
    assert refused.returncode == 1 and "still running" in refused.stderr
