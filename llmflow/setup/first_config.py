"""Writes a first configuration and its secrets. No existing file is overwritten."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from llmflow.core.config.schema.cluster import DEFAULT_AUDIO_PRICE, DEFAULT_PRICE
from llmflow.core.config.secrets import create_secret_file
from llmflow.core.config.values import Address
from proxy.engines.facts import ServerFacts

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
{cost}

  upstream "engine" {{
    base_url   = {base_url}
    max_active = {slots} # {slots_meaning}
  }}
}}
"""

_COST = """\
  # GPU-hours per million tokens.
  cost {{
    input_per_mtok  = {0.input}
    cached_per_mtok = {0.cached}
    output_per_mtok = {0.output}
  }}"""

_NO_COST = f"""\
  # Until you state prices, a million tokens cost {DEFAULT_PRICE} GPU-hour, flagged as an estimate.
  # cost {{
  #   input_per_mtok  = 0.02
  #   cached_per_mtok = 0.002
  #   output_per_mtok = 0.2
  # }}"""

_NO_AUDIO_COST = f"""\
  # Until you state a price, a minute of audio costs {DEFAULT_AUDIO_PRICE} GPU-hours, flagged as an estimate.
  # cost {{ audio_per_minute = 0.0005 }}"""

_EXAMPLE_ENGINE = ServerFacts(base_url="http://gpu01.example:8000", models={"my-model": None})


class Prices(NamedTuple):
    """In GPU-hours per million tokens."""

    input: int
    cached: int
    output: int


def write_installation(path: Path, text: str) -> None:
    """Raises FileExistsError if there is a configuration already. Secrets that exist are kept."""
    if path.exists():
        raise FileExistsError(path)
    (path.parent / "secrets").mkdir(mode=0o700, parents=True, exist_ok=True)
    for secret in SECRETS:
        create_secret_file(path.parent / secret)
    with open(path, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)


def render(
    listen: Address, facts: ServerFacts | None, key_file: Path | None, prices: Prices | None = None
) -> str:
    head = _HEAD.format(listen=quote(listen), capacity=(facts and facts.slots) or VLLM_DEFAULT_SEQUENCES)
    if facts:
        return head + "".join(_model(name, facts, key_file, prices) for name in model_names(facts))
    sample = _model("my-model", _EXAMPLE_ENGINE, Path("secrets/engine.key"), prices).strip().splitlines()
    return (
        head
        + "\n# Describe each model like this.\n"
        + "".join(f"# {line}".rstrip() + "\n" for line in sample)
    )


def model_names(facts: ServerFacts) -> list[str]:
    """whisper.cpp has no name for its model, and answers to any."""
    return ["whisper"] if facts.audio_path else list(facts.models)


def _model(name: str, facts: ServerFacts, key_file: Path | None, prices: Prices | None) -> str:
    attributes = {
        "engine": facts.engine and quote(facts.engine),
        "pool": quote("main"),
        "context_length": facts.models.get(name),
        "key_file": key_file and quote(key_file),
    }
    return _MODEL.format(
        name=quote(name),
        attributes="".join(f"  {key:14} = {value}\n" for key, value in attributes.items() if value),
        cost=_COST.format(prices) if prices else _NO_AUDIO_COST if facts.audio_path else _NO_COST,
        base_url=quote(facts.base_url),
        slots=facts.slots or VLLM_DEFAULT_SEQUENCES,
        slots_meaning="the server's slots" if facts.slots else "set this to vLLM's --max-num-seqs",
    )


def quote(value: object) -> str:
    """An HCL string, in which `${` and `%{` would otherwise begin a template."""
    return json.dumps(str(value), ensure_ascii=False).replace("${", "$${").replace("%{", "%%{")
