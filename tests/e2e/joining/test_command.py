"""`llmflow join`, the sbatch example and the guide's curl, against `serve`. A file server is the engine."""

import json
import re
import shlex
import signal
import subprocess
import sys
import time

import pytest
from playwright.async_api import expect

from tests.deploy.programs import ROOT, adapted, program
from tests.e2e.joining.jobs import TOKEN, job, join_command, joinable, pool_on
from tests.support.browser import browser, page  # noqa: F401 - fixtures.
from tests.support.processes import answers, free_port, running, wait_until
from tests.support.serve import MANAGE, manage, serving

pytestmark = pytest.mark.long


class Site:
    def __init__(self, folder, served):
        self.folder, self.served = folder, served
        (folder / "pages/v1").mkdir(parents=True)
        (folder / "pages/health").touch()
        (folder / "pages/v1/models").write_text(json.dumps({"data": [{"id": "smollm2"}]}))

    def engine(self):
        pages = str(self.folder / "pages")
        return [sys.executable, "-m", "http.server", "--bind=127.0.0.1", "-d", pages, str(self.port)]

    def join(self, *more):
        return join_command(self.folder, self.served.url, self.port, *more)

    def servers(self):
        return pool_on(self.served)["servers"]

    def wait_for(self, started, slots):
        wait_until(lambda: pool_on(self.served)["capacity"] == slots, started.process, started.log)


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("joining")
    with serving(folder, *joinable(folder, 'drain_before = "1h"')) as served:
        yield Site(folder, served)


@pytest.fixture
def site(started):
    started.port = free_port()
    return started


def run(command):
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_the_sbatch_example_joins_and_leaves_at_slurms_warning_with_no_secret_on_show(site, tmp_path):
    replacements = {
        "$HOME/.config/llmflow": site.folder,
        "$((20000 + SLURM_JOB_ID % 10000))": site.port,
        "exec llmflow": f"exec {shlex.join(MANAGE)}",
        "https://llm.example --model llama": f"{site.served.url} --model chat",
        '--port "$port" --': '--url "http://127.0.0.1:$port" --',
        "vllm serve": f"sh -c {shlex.quote('exec ' + shlex.join(site.engine()))}",
    }
    (tmp_path / "job.sh").write_text(adapted("slurm/vllm.sbatch", replacements))
    with job(
        ["bash", tmp_path / "job.sh"], tmp_path / "log", http_proxy=f"http://127.0.0.1:{free_port()}"
    ) as batch:
        site.wait_for(batch, 128)
        wait_until(lambda: "joined" in batch.log.read_text(), batch.process, batch.log)
        command, engine = batch.processes()
        shown = " ".join([*command.cmdline(), *engine.cmdline()])
        assert engine.environ()["VLLM_API_KEY"] == "test-key"
        assert TOKEN not in shown + str(engine.environ()) and "test-key" not in shown
        batch.process.send_signal(signal.SIGUSR1)
        assert (batch.process.wait(60), engine.is_running(), site.servers()) == (0, False, [])
    said = re.findall(r"llmflow join: (waiting|joined|got|draining|left)", batch.log.read_text())
    assert said == ["waiting", "joined", "got", "draining", "left"]
    assert TOKEN not in batch.log.read_text() + site.served.log.read_text()


def test_it_leaves_before_the_jobs_end(site, tmp_path):
    end = str(int(time.time()) + 3000)
    with job(site.join("--", *site.engine()), tmp_path / "log", SLURM_JOB_END_TIME=end) as ending:
        assert (ending.process.wait(60), site.servers()) == (0, [])
    assert "the job is about to end" in ending.log.read_text()


def test_an_engine_that_dies_is_left_and_gives_its_status(site, tmp_path):
    with job(site.join("--max-active=3", "--", *site.engine()), tmp_path / "log") as dying:
        site.wait_for(dying, 3)
        dying.processes()[1].kill()
        assert (dying.process.wait(60), site.servers()) == (128 + signal.SIGKILL, [])


def test_the_engine_and_its_lease_end_when_the_command_is_killed(site, tmp_path):
    with job(site.join("--max-active=3", "--lease=1s", "--", *site.engine()), tmp_path / "log") as killed:
        site.wait_for(killed, 3)
        killed.process.kill()
    served = site.served
    wait_until(lambda: not answers(f"http://127.0.0.1:{site.port}"), served.process, served.log)
    wait_until(lambda: not site.servers(), served.process, served.log)


def test_the_engines_options_are_its_own_and_django_is_never_set_up(site):
    engine = ["sh", "-c", 'echo "$@"; exit 7', "sh", "--version", "--help"]
    python, *rest = site.join("--", *engine)
    done = run([python, "-X", "importtime", *rest])
    assert (done.returncode, done.stdout) == (7, "--version --help\n")
    assert "httpx" in done.stderr and not re.search(r"llmflow\.settings|django\.db", done.stderr)


def test_a_mistake_is_named_before_the_engine_is_started(site, tmp_path):
    (tmp_path / "wrong").write_text("w" * 40)
    mistakes = {
        f"--token-file={tmp_path / 'wrong'}": "the gateway refused: .*token",
        f"--token-file={tmp_path / 'absent'}": ".*absent",
        f"--url={site.served.url}": "something already listens",
        f"--gateway={site.served.url}/elsewhere": ".*(--gateway|refused)",
    }
    for option, message in mistakes.items():
        done = run(site.join(option, "--", "echo", "started"))
        assert (done.returncode, done.stdout) == (1, "")
        assert re.fullmatch(f"llmflow join: {message}.*\n", done.stderr)


async def test_the_fair_share_page_follows_a_server_and_says_what_it_adds(site, tmp_path, page):  # noqa: F811
    link = manage("login-link", "-c", site.served.config_path).stdout
    await page.goto(site.served.url + re.search(r"/console/\S+", link)[0])
    await page.get_by_role("button", name="Sign in").click()
    await page.get_by_role("link", name="Fair share", exact=True).first.click()
    await expect(pools := page.locator("#pools")).to_contain_text("0 of 0 slots", timeout=60_000)
    with job(site.join("--name=node7", "--max-active=12", "--", *site.engine()), tmp_path / "log"):
        await expect(pools).to_contain_text("chat/node7 adds 12: its max_active of 12", timeout=60_000)
        await expect(pools).to_contain_text("75% share · 9 reserved")
    await expect(pools).to_contain_text("0 of 0 slots", timeout=60_000)
    assert page.problems == []


@pytest.mark.parametrize("stopped", ["script", "engine"])
def test_the_guides_curl_joins_and_leaves_when_it_or_its_engine_is_stopped(site, tmp_path, stopped):
    program("curl")
    guide = (ROOT / "docs/guides/operator/slurm-jobs.md").read_text()
    lines = re.search(r"```bash\n(.*?)```", guide, re.DOTALL)[1]
    (tmp_path / "join.sh").write_text(lines.replace("sleep 10", "sleep 0.5"))
    variables = {
        "GATEWAY": site.served.url,
        "MODEL": "chat",
        "ENGINE": f"http://127.0.0.1:{site.port}",
        "NAME": "by-hand",
        "TOKEN_FILE": str(site.folder / "join.token"),
        "SLURM_JOB_END_TIME": str(int(time.time()) + 86_400),
    }
    with running(site.engine(), tmp_path / "engine.log") as engine:
        wait_until(lambda: answers(variables["ENGINE"]), engine, tmp_path / "engine.log")
        with job(["bash", tmp_path / "join.sh"], tmp_path / "log", **variables) as script:
            site.wait_for(script, 64)
            assert [server["name"] for server in site.servers()] == ["chat/by-hand"]
            (engine if stopped == "engine" else script.process).terminate()
            assert (script.process.wait(60), site.servers()) == (0, [])
