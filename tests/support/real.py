"""Real servers. A test that needs one which is not installed skips, and says how to get it."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import psutil
import psycopg
import pytest

from tests.support.processes import answers, free_port, running, wait_until

SCRIPTS = Path(__file__).parent.parent / "real"
INSTALLED = Path(os.environ.get("DIR", Path.home() / ".cache" / "llmflow-real"))


@contextlib.contextmanager
def engine_server(script, log, *arguments, timeout=90):
    """Runs tests/real/llama-server, whisper-server or vllm-server on a free port, and gives its URL."""
    port = free_port()
    with running([SCRIPTS / script, "--port", port, *arguments], log) as process:
        url = f"http://127.0.0.1:{port}"
        wait_until(lambda: answers(f"{url}/health"), process, log, timeout)
        yield url


def thinking_tokenizer(folder):
    """The test model's, with spare tokens renamed to those that vLLM's parsers look for."""
    folder.mkdir()
    tokenizer = (INSTALLED / "smollm2/tokenizer.json").read_text()
    tags = {
        "<repo_name>": "<think>",
        "<reponame>": "</think>",
        "<file_sep>": "<tool_call>",
        "<filename>": "</tool_call>",
    }
    for spare, tag in tags.items():
        tokenizer = tokenizer.replace(spare, tag)
    parsed = json.loads(tokenizer)
    for token in parsed["added_tokens"]:
        token["special"] &= token["content"] not in tags.values()
    (folder / "tokenizer.json").write_text(json.dumps(parsed))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="session")
def llama_server(tmp_path_factory):
    """llama.cpp serving "smollm2" with two slots."""
    if not (INSTALLED / "smollm2.gguf").exists():
        pytest.skip("llama-server is not installed: run tests/real/llama-server --version")
    with engine_server("llama-server", tmp_path_factory.mktemp("llama") / "log") as url:
        yield url


@pytest.fixture(scope="module")
def whisper_server(tmp_path_factory):
    if not (INSTALLED / "whisper-tiny.bin").exists():
        pytest.skip("whisper-server is not installed: run tests/real/whisper-server --help")
    with engine_server("whisper-server", tmp_path_factory.mktemp("whisper") / "log") as url:
        yield url


class Postgres:
    def __init__(self, programs, folder):
        self.port, self.folder, self._programs = free_port(), folder, programs
        self.url = f"postgres://postgres@127.0.0.1:{self.port}"
        self._frozen = []

    def program(self, name):
        return self._programs / name

    def run(self, program, *arguments):
        # PostgreSQL refuses to run as root.
        user = {"user": "postgres", "group": "postgres"} if os.geteuid() == 0 else {}
        command = [self._programs / program, *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=self.folder, timeout=120, **user)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self.folder} -F"
        self.run("pg_ctl", "-D", "data", "-l", "log", "-o", options, "-w", "start")

    def stop(self):
        self.run("pg_ctl", "-D", "data", "-m", "immediate", "stop")

    def freeze(self):
        """Its sockets stay open and nothing answers, as when its machine hangs."""
        postmaster = psutil.Process(int((self.folder / "data/postmaster.pid").read_text().split()[0]))
        postmaster.suspend()
        self._frozen = [postmaster, *postmaster.children()]
        for process in self._frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()

    def thaw(self):
        while self._frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._frozen.pop().resume()

    def new_database(self):
        name = f"llmflow_{uuid.uuid4().hex}"
        with psycopg.connect(f"{self.url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{self.url}/{name}"


@contextlib.contextmanager
def postgres_server():
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not initdb:
        pytest.skip("PostgreSQL is not installed")
    with tempfile.TemporaryDirectory() as folder:
        if os.geteuid() == 0:
            shutil.chown(folder, "postgres")
        server = Postgres(Path(initdb).resolve().parent, Path(folder))
        server.run("initdb", "-A", "trust", "-U", "postgres", "-E", "UTF8", "--no-sync", "-D", "data")
        server.start()
        try:
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="session")
def postgres():
    with postgres_server() as server:
        yield server
