import json
import re
import shlex
import stat
import subprocess

from llmflow.core.config import load, loads
from llmflow.core.config.secret_checks import secret_problems
from llmflow.setup import first_config
from proxy.engines.facts import ServerFacts
from tests.support.configuration import ENGINE_KEY
from tests.support.processes import free_port, running, wait_until
from tests.support.serve import MANAGE, manage


def test_init_writes_a_valid_private_installation_and_never_overwrites(tmp_path):
    assert manage("init", cwd=tmp_path).returncode == 0
    assert load(tmp_path / "gateway.hcl", secret_problems).orgs["default"].teams
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in files] == [0o600] * 3

    before = [path.read_bytes() for path in files]
    again = manage("init", cwd=tmp_path)
    assert again.returncode == 1
    assert "exists already" in again.stderr
    assert [path.read_bytes() for path in files] == before


def test_init_finds_a_real_servers_engine_models_and_slots(tmp_path, llama_server):
    refused = manage("init", "--upstream", llama_server, cwd=tmp_path)
    assert (refused.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "--key-file" in refused.stderr

    (tmp_path / "key").write_text(ENGINE_KEY)
    assert (
        manage("init", "--upstream", f"{llama_server}/v1", "--key-file", "key", cwd=tmp_path).returncode == 0
    )
    loaded = load(tmp_path / "gateway.hcl", secret_problems)
    found = loaded.models["smollm2"]
    assert (found.engine, found.context_length) == ("llamacpp", 1024)
    assert (loaded.pools["main"].capacity, loaded.max_active(llama_server)) == (2, 2)


def test_whatever_an_engine_calls_its_model_stays_a_name():
    name = 'a "b" ${c} %{d} \\'
    text = first_config.render(
        first_config.DEFAULT_LISTEN,
        ServerFacts(base_url="http://a.example", engine="vllm", models={name: 8}),
        None,
    )
    assert list(loads(text).models) == [name]


def test_quickstart_prints_a_curl_line_that_gets_a_simulated_answer(tmp_path):
    log = tmp_path / "log"
    with running(
        [*MANAGE, "quickstart", "--listen", f"127.0.0.1:{free_port()}"], log, cwd=tmp_path
    ) as process:
        curl = wait_until(lambda: re.search(r"^curl .*\n", log.read_text(), re.MULTILINE), process, log)[0]
        answer = subprocess.run(
            [*shlex.split(curl), "--noproxy", "*"], capture_output=True, timeout=60
        ).stdout
        process.terminate()
        process.wait(60)
    assert "is simulated" in json.loads(answer)["choices"][0]["message"]["content"]
    assert re.search(r"Console: +http://127.0.0.1:\d+/console/link/\S+", log.read_text())
    assert "SIMULATED" in log.read_text()
    assert "is treated as" not in log.read_text()
    assert load(tmp_path / ".run" / "gateway.hcl").models["simulated"].cost.output_per_mtok
    assert process.returncode == 0


def test_a_key_that_no_header_could_carry_gets_one_line(tmp_path):
    (tmp_path / "key").write_text("clé")
    done = manage("init", "--upstream", f"http://127.0.0.1:{free_port()}", "--key-file", "key", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n"), "not ASCII" in done.stderr) == (1, 1, True)


def test_no_model_that_init_describes_is_free():
    facts = ServerFacts(base_url="http://a.example", models={"chat": 8})
    prices = loads(first_config.render(first_config.DEFAULT_LISTEN, facts, None)).models["chat"].cost
    assert (prices.input_per_mtok, prices.cached_per_mtok, prices.output_per_mtok) == (1, 1, 1)
