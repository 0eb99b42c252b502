"""Configuration files for tests: two organisations, and whatever a test adds."""

import json

import pytest

from accounts import auth_failures
from llmflow.core import config
from proxy.http import refusal_pace

MASTER_KEY = "test-master-key-0123456789abcdefghij"
ENGINE_KEY = "test-key"
SECRETS = {
    "master.key": MASTER_KEY,
    "salt.key": "test-salt-key-0123456789abcdefghijkl",
    "engine.key": ENGINE_KEY,
}

BASE = """
master_key_file     = "master.key"
cache_salt_key_file = "salt.key"

org "north" {
  share = 0.75
  team "nlp" {}
  team "vision" {}
}
org "south" {
  share = 0.25
  team "chem" {}
}
"""
ROTATION = """
vault {
  address    = "https://vault.example"
  token_file = "engine.key"
}
key_rotation { vault_prefix = "secret/keys" }
"""


def pool(name="main", capacity=4, extra=""):
    return f'pool "{name}" {{\ncapacity = {capacity}\n{extra}\n}}\n'


def model(*urls, name="chat", engine="vllm", pool="main", extra="", upstream=""):
    """Priced so that a fresh prompt token costs 1000 nano-GPU-hours, a cached one 100, and output 10000."""
    upstreams = "".join(
        f'upstream "gpu{number}" {{\nbase_url = "{url}"\n{upstream}\n}}\n'
        for number, url in enumerate(urls, start=1)
    )
    return f"""
model "{name}" {{
  upstream_model = "smollm2"
  engine   = {json.dumps(engine)}
  pool     = "{pool}"
  key_file = "engine.key"
  cost {{
    input_per_mtok  = 1
    cached_per_mtok = 0.1
    output_per_mtok = 10
  }}
  {extra}
  {upstreams}
}}
"""


def write_config(folder, *parts, base=BASE):
    folder.mkdir(parents=True, exist_ok=True)
    for name, secret in SECRETS.items():
        (folder / name).write_text(secret + "\n")
    path = folder / "gateway.hcl"
    path.write_text("\n".join([base, *parts]))
    return path


@pytest.fixture
def configure(tmp_path):
    """Activates the base configuration plus the given HCL, until the test ends."""
    return lambda *parts, **options: config.activate(config.load(write_config(tmp_path, *parts, **options)))


@pytest.fixture(autouse=True)
def _fresh_process_state(monkeypatch):
    monkeypatch.setattr(auth_failures, "limit", auth_failures.FailureLimit())
    monkeypatch.setattr(refusal_pace, "pace", refusal_pace.RefusalPace())
    before = config.current()
    yield
    config.activate(before)
