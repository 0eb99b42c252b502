"""Writes a first configuration and its secrets. No existing file is overwritten."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from llmflow.core.config.secrets import create_secret_file
from llmflow.core.config.values import Address
from llmflow.setup.probe import EngineFacts

DEFAULT_LISTEN = Address("127.0.0.1", 8080)
VLLM_DEFAULT_SEQUENCES = 256
MASTER_KEY_FILE = "secrets/master.key"
SECRETS = (MASTER_KEY_FILE, "secrets/cache-salt.key")

_HEAD = """\
# llmflow's configuration. Paths are relative to this file. After a change, run `llmflow check-config`.

listen              = {listen}
master_key_file     = "secrets/master.key"
cache_salt_key_file = "secrets/cache-salt.key"

# One block for each institution. Their shares add up to at most 1.
org "default" {{
  share = 1
  team "default" {{}}
}}

pool "main" {{
  capacity = {capacity} # sequences that the pool sustains at once
}}
"""

_MODEL = """
model {name} {{
{attributes}
  # GPU-hours per million tokens. While all are 0, requests cost nothing and no budget runs out.
  cost {{
    input_per_mtok  = {prices.input}
    cached_per_mtok = {prices.cached}
    output_per_mtok = {prices.output}
  }}

  upstream "engine" {{
    base_url   = {base_url}
    max_active = {slots} # {slots_meaning}
  }}
}}
"""

_EXAMPLE_ENGINE = EngineFacts("http://gpu01.example:8000", "vllm", {"my-model": None}, None)


class Prices(NamedTuple):
    """In GPU-hours per million tokens."""

    input: int = 0
    cached: int = 0
    output: int = 0


FREE = Prices()


def write_installation(path: Path, text: str) -> None:
    """Raises FileExistsError if there is a configuration already. Secrets that exist are kept."""
    if path.exists():
        raise FileExistsError(path)
    (path.parent / "secrets").mkdir(mode=0o700, parents=True, exist_ok=True)
    for secret in SECRETS:
        create_secret_file(path.parent / secret)
    with open(path, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)


def render(listen: Address, facts: EngineFacts | None, key_file: Path | None, prices: Prices = FREE) -> str:
    head = _HEAD.format(listen=_quote(listen), capacity=(facts and facts.slots) or VLLM_DEFAULT_SEQUENCES)
    if facts:
        return head + "".join(_model(name, facts, key_file, prices) for name in facts.models)
    sample = _model("my-model", _EXAMPLE_ENGINE, Path("secrets/engine.key"), prices).strip().splitlines()
    return (
        head
        + "\n# Describe each model like this.\n"
        + "".join(f"# {line}".rstrip() + "\n" for line in sample)
    )


def _model(name: str, facts: EngineFacts, key_file: Path | None, prices: Prices) -> str:
    attributes = {
        "engine": _quote(facts.engine),
        "pool": _quote("main"),
        "context_length": facts.models[name],
        "key_file": key_file and _quote(key_file),
    }
    return _MODEL.format(
        name=_quote(name),
        attributes="".join(f"  {key:14} = {value}\n" for key, value in attributes.items() if value),
        prices=prices,
        base_url=_quote(facts.base_url),
        slots=facts.slots or VLLM_DEFAULT_SEQUENCES,
        slots_meaning="the server's slots" if facts.slots else "set this to vLLM's --max-num-seqs",
    )


def _quote(value: object) -> str:
    """An HCL string, in which `${` and `%{` would otherwise begin a template."""
    return json.dumps(str(value), ensure_ascii=False).replace("${", "$${").replace("%{", "%%{")
