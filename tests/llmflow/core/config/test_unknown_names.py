"""Slips, and files that were written for the Go gateway."""

from pathlib import Path

import pytest

from llmflow.core.config import Config, ConfigError, go_gateway, loads
from llmflow.core.config.sections import BlockRule, rules_of
from tests.support.configuration import BASE, model, pool

MANUAL = Path(__file__).parents[4] / "docs/reference/configuration.md"
URL = "http://gpu.example"


def refusal(*parts):
    with pytest.raises(ConfigError) as raised:
        loads("\n".join([*parts, BASE]))
    return str(raised.value)


def in_model(text):
    return pool() + model(URL, extra=text)


def in_cost(text):
    return pool() + model(URL).replace("cost {", f"cost {{\n{text}")


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ('store { spool_dir = "/var/spool/x" }', "the spool is in data_dir"),
        ("store { spool_max_bytes = 1 }", "queue_size bounds it"),
        ('ha { listen = "127.0.0.1:9444" }', "a redis block"),
        ('team "a" { share = 1 }', 'write org "name"'),
        ('profile "q" { days = 0.25 }', "a budget"),
        ('guardrail "pii" {}', "nothing here filters"),
        ("fluids { pue = 1.3 }", "energy is not billed"),
        (pool(extra="shares = { north = 0.5, south = 0.5 }"), "applies to every pool"),
        (pool(extra='borrow = "all"'), "headroom"),
        (in_model("slurm {}"), "an upstream block"),
        ("slurm {}", "an upstream block"),
        (in_model('provider = "bedrock"'), "only vLLM and llama.cpp"),
        (in_model('region = "eu"'), "only vLLM and llama.cpp"),
        (in_model("context_window = 8"), "write context_length"),
        (in_cost("cache_write_5m_per_mtok = 2.5"), "the input price"),
        ('jwt "a" {}', "keep one jwt block"),
        ('sso { min_refresh = "1m" }', "once in 5 s"),
    ],
    ids=lambda value: value[-24:],
)
def test_what_only_the_go_gateway_has_is_refused_with_what_to_do(text, advice):
    (line,) = [line for line in refusal(text).splitlines() if "Go gateway" in line]
    assert advice in line
    assert "did you mean" not in line


def test_the_manual_lists_every_name_that_is_not_carried_over():
    listed = MANUAL.read_text().partition("## From the Go gateway")[2]
    assert [name for names in go_gateway.ADVICE.values() for name in names if f"`{name}`" not in listed] == []


def test_no_name_that_we_have_is_said_to_be_missing():
    def ours(section, block=""):
        for name, (_, rule) in rules_of(section).items():
            yield block, name
            if isinstance(rule, BlockRule):
                yield from ours(rule.section, name)

    assert [pair for pair in ours(Config) if pair[1] in go_gateway.ADVICE.get(pair[0], ())] == []


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("Retries = 1", "retries"),
        ("lisen = 1", "listen"),
        ("dataDir = 1", "data_dir"),
        ("datadir = 1", "data_dir"),
        ("data-dir = 1", "data_dir"),
        ("master_key = 1", "master_key_file"),
        ('models "a" {}', "model"),
        (in_cost("cache_per_mtok = 1"), "cached_per_mtok"),
        (in_model("max_tokens = 1"), "max_output_tokens"),
        (in_model("max_input_tokens = 1"), None),
        (in_model("origin = 1"), None),
        (in_cost("output_per_ktok = 1"), None),
        (in_cost("reasoning_per_mtok = 1"), None),
        (in_cost("cache_write_per_mtok = 1"), None),
        (pool() + model(URL, upstream="min_active = 1"), None),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_setting_is_suggested_for_a_slip_and_not_for_a_name_that_means_something_else(text, meant):
    assert refusal(text).partition("; did you mean ")[2] == (f'"{meant}"?' if meant else "")
