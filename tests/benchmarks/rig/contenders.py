"""Starts each proxy in front of the one upstream, all on the same Python."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import psutil

from tests.benchmarks.rig import routers
from tests.benchmarks.rig.agent import agent_turn
from tests.benchmarks.rig.load import chat_request
from tests.support.configuration import MASTER_KEY, model, pool, write_config
from tests.support.processes import free_port, running, wait_until
from tests.support.real import INSTALLED, postgres_server
from tests.support.serve import MANAGE

RELEASE = "8bc907c"
SLOTS = 4096
# High enough never to refuse, so that every check runs and passes.
KEY_LIMITS = {"rpm": 10**8, "tpm": 2 * 10**9, "max_inflight": 10_000}
ACTIVE_KEYS = 20

LITELLM_VERSION = "1.108.22"
LITELLM = INSTALLED / "litellm"
# With these LiteLLM uses the copies that it ships, and fetches nothing.
LITELLM_LOCAL = [
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
]

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 8192; }}
http {{
  access_log off; client_max_body_size 8m; client_body_buffer_size 1m; keepalive_requests 1000000;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  upstream engine {{ server {upstream}; keepalive 512; keepalive_requests 1000000; }}
  server {{
    listen 127.0.0.1:{port};
    location / {{
      proxy_pass http://engine; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
    }}
  }}
}}
"""


@dataclass(eq=False)
class Contender:
    name: str
    port: int
    pid: int
    start_seconds: float
    keys: list = field(default_factory=lambda: ["none"])
    model: str = "chat"
    process: subprocess.Popen | None = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def request(self, key, **fields):
        return chat_request(key, model=self.model, **fields)

    def some_keys(self, count):
        return list(itertools.islice(itertools.cycle(self.keys), count))

    def admin(self, method, path, body=None, token=MASTER_KEY):
        headers = {"authorization": f"Bearer {token}"}
        return _http.request(method, self.url + path, json=body, headers=headers).raise_for_status()

    def cpu_seconds(self):
        return sum(sum(process.cpu_times()[:2]) for process in self._processes())

    def resident_bytes(self):
        return sum(process.memory_info().rss for process in self._processes())

    def stop(self):
        process = psutil.Process(self.pid)
        process.terminate()
        process.wait(60)

    def _processes(self):
        process = psutil.Process(self.pid)
        return [process, *process.children(recursive=True)]


_http = httpx.Client(trust_env=False, timeout=120, limits=httpx.Limits(max_keepalive_connections=0))


def _answers(port):
    """Any answer will do, but it must come from the application and not only from a listening socket."""
    with contextlib.suppress(httpx.TransportError):
        return _http.get(f"http://127.0.0.1:{port}/v1/models")
    return None


class Rig:
    """Everything that it starts is stopped when its `with` block ends."""

    def __init__(self, folder):
        self._folder, self._stack = Path(folder), contextlib.ExitStack()
        # Without compiled bytecode, LiteLLM spends a third of each request on an import that fails.
        self._environment = {
            key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"
        }

    def __enter__(self):
        port = free_port()
        self.direct = self._start(
            "direct", port, [sys.executable, "-m", "tests.benchmarks.rig.upstream", port, "resumes"]
        )
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def _start(self, name, port, command, **environment):
        log, started = self._folder / f"{name}.log", time.perf_counter()
        process = self._stack.enter_context(running(command, log, env=self._environment | environment))
        wait_until(lambda: _answers(port), process, log, timeout=180)
        return Contender(name, port, process.pid, time.perf_counter() - started, process=process)

    def bare(self, name="bare", delay=0.0):
        port = free_port()
        return self._start(
            name, port, [sys.executable, "-m", "tests.benchmarks.rig.bare", port, self.direct.url, delay]
        )

    def featureless(self):
        port, path = self._install(name := "featureless")
        command = [sys.executable, "-m", "tests.benchmarks.rig.featureless", port, self.direct.url]
        return self._start(name, port, command, LLMFLOW_CONFIG=str(path))

    def nginx(self):
        port, path = free_port(), self._folder / "nginx.conf"
        path.write_text(NGINX.format(port=port, upstream=f"127.0.0.1:{self.direct.port}"))
        return self._start("nginx", port, [nginx_program(), "-p", self._folder, "-c", path, "-e", "stderr"])

    def router(self, name, command):
        port, log = free_port(), self._folder / f"{name}.log"
        started = self._start(name, port, command(port, [self.direct.url]))
        wait_until(lambda: _http.get(started.url + routers.READY_PATH).is_success, started.process, log)
        started.model = routers.ROUTERS_MODEL
        return started

    def until_pausable(self, gateway):
        """Raises unless an agent's stream can then be paused, which costs more than one that cannot."""
        log = self._folder / f"{gateway.name}.log"
        wait_until(lambda: "resumes completions" in log.read_text(), gateway.process, log)
        turn = gateway.request(gateway.keys[0], stream=True, user="pausable", **agent_turn())
        headers = {"authorization": f"Bearer {gateway.keys[0]}"}
        body = turn.partition(b"\r\n\r\n")[2]
        _http.post(f"{gateway.url}/v1/chat/completions", content=body, headers=headers).raise_for_status()
        return gateway

    def litellm(self):
        """With a master key only, and no database: the least that it can be asked to do."""
        port, path = free_port(), self._folder / "litellm.yaml"
        target = {"model": "hosted_vllm/smollm2", "api_base": f"{self.direct.url}/v1", "api_key": "none"}
        models = [{"model_name": "chat", "litellm_params": target}]
        path.write_text(
            json.dumps({"model_list": models, "general_settings": {"master_key": f"sk-{MASTER_KEY}"}})
        )
        command = [LITELLM / "bin/litellm", "--config", path, "--host", "127.0.0.1", "--port", port]
        started = self._start(
            "LiteLLM", port, command, **{f"LITELLM_LOCAL_{name}": "True" for name in LITELLM_LOCAL}
        )
        started.keys = [f"sk-{MASTER_KEY}"]
        return started

    def llmflow(self, name="llmflow", *parts, uvicorn=False, slots=SLOTS, manage=MANAGE):
        """With everything on: key limits, budgets on three scopes, the queue, the spool and metrics."""
        port, path = self._install(name, *parts, slots=slots)
        subprocess.run([*manage, "migrate", "-c", path, "-v0"], check=True, env=self._environment)
        other_server = [
            sys.executable,
            "-m",
            "uvicorn",
            "llmflow.asgi:application",
            "--no-access-log",
            "--port",
            port,
        ]
        started = self._start(
            name, port, other_server if uvicorn else [*manage, "serve"], LLMFLOW_CONFIG=str(path)
        )
        keys = [
            started.admin("POST", "/admin/keys", {"team": "nlp", **KEY_LIMITS}).json()
            for _ in range(ACTIVE_KEYS)
        ]
        for kind, holder in [("org", "north"), ("team", "nlp"), *(("key", key["id"]) for key in keys)]:
            budget = {"kind": kind, "name": holder, "period": "month", "max_cost": 10**6}
            started.admin("PUT", "/admin/budgets", budget)
        started.keys = [key["key"] for key in keys]
        return started

    def large_llmflow(self):
        scim = 'scim {\ntoken_file = "master.key"\ngroup "all" { team = "nlp" }\n}'
        port, path = self._install("large", scim)
        environment = self._environment | {"LLMFLOW_CONFIG": str(path)}
        subprocess.run([sys.executable, "-m", "tests.benchmarks.rig.seed"], check=True, env=environment)
        started = self._start("llmflow, 10,000 keys", port, [*MANAGE, "serve", "-c", path])
        started.keys = [f"llmf-{number}" for number in range(ACTIVE_KEYS)]
        return started

    def populated_llmflow(self, people):
        is_new = not (self._folder / (name := f"{people}-people")).exists()
        port, path = self._install(name)
        if is_new:
            fill = [sys.executable, "-m", "tests.benchmarks.rig.population", str(people)]
            subprocess.run(fill, check=True, env=self._environment | {"LLMFLOW_CONFIG": str(path)})
        return self._start(name, port, [*MANAGE, "serve", "-c", path])

    def shared_llmflow(self):
        return self.llmflow("llmflow, Redis and PostgreSQL", self.shared_services()[0])

    def shared_services(self):
        """A new database and Redis. Gives the replicas' settings for them, and Redis's process."""
        port = free_port()
        (folder := self._folder / f"services-{port}").mkdir()
        (folder / "dsn").write_text(self._stack.enter_context(postgres_server()).new_database())
        (folder / "url").write_text(f"redis://127.0.0.1:{port}")
        (folder / "secret.key").write_text("test-secret-key-0123456789abcdefghijk")
        command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
        process = self._stack.enter_context(running(command, folder / "redis.log"))
        settings = f"""
            secret_key_file = "{folder / "secret.key"}"
            store {{
              kind     = "postgres"
              dsn_file = "{folder / "dsn"}"
            }}
            redis {{ url_file = "{folder / "url"}" }}
        """
        return settings, Contender("Redis", port, process.pid, 0)

    def release(self):
        """The `manage.py` of the last release, from this repository's history."""
        archive = subprocess.run(["git", "archive", RELEASE], check=True, capture_output=True).stdout
        (folder := self._folder / RELEASE).mkdir()
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        return [sys.executable, folder / "manage.py"]

    def _install(self, name, *parts, slots=SLOTS):
        port = free_port()
        cluster = [pool(capacity=slots), model(self.direct.url, upstream=f"max_active = {slots}")]
        return port, write_config(self._folder / name, f'listen = "127.0.0.1:{port}"', *cluster, *parts)


def nginx_program():
    return shutil.which("nginx") or shutil.which("/usr/sbin/nginx")


def install_litellm():
    if not (LITELLM / "bin/litellm").exists():
        print(f"Installing LiteLLM {LITELLM_VERSION} into {LITELLM}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", LITELLM], check=True)
        subprocess.run(
            [LITELLM / "bin/pip", "install", "-q", f"litellm[proxy]=={LITELLM_VERSION}"], check=True
        )
