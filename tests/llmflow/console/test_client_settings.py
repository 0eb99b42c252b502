import ast
import re
import shlex
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest

from llmflow.console.ui.client_settings import CLIENTS, FRONT_ENDS, Target

MANUAL = Path(__file__).parents[3] / "docs/reference/clients.md"
EXAMPLE = Target(address="https://llm.example", secret="KEY", model="chat", context_length=65536)
AWKWARD = replace(EXAMPLE, model='l\'équipe/"a b" $(id)')


@pytest.mark.parametrize("client", [name for name in CLIENTS if name != "curl"])
def test_the_manual_has_the_settings_that_the_console_shows(client):
    assert CLIENTS[client](EXAMPLE) in MANUAL.read_text()


@pytest.mark.parametrize("settings", FRONT_ENDS.values())
def test_and_those_of_front_ends(settings):
    assert settings(EXAMPLE) in (MANUAL.parents[1] / "guides/lead/front-end.md").read_text()


@pytest.mark.parametrize("client", ["Python", "LangChain", "LlamaIndex"])
def test_a_models_name_stays_text_in_python(client):
    nodes = ast.walk(ast.parse(CLIENTS[client](AWKWARD)))
    assert AWKWARD.model in [node.value for node in nodes if isinstance(node, ast.Constant)]


def test_a_models_name_stays_text_in_a_shell():
    assert f"ANTHROPIC_MODEL={AWKWARD.model}" in shlex.split(CLIENTS["Claude Code"](AWKWARD))
    assert f"openai-api/llmflow/{AWKWARD.model}" in shlex.split(CLIENTS["inspect-ai"](AWKWARD))
    options = [word for word in shlex.split(CLIENTS["Codex"](AWKWARD)) if word.startswith("model")]
    assert tomllib.loads("\n".join(options))["model"] == AWKWARD.model


@pytest.mark.parametrize(
    ("context", "most", "asked"), [(32768, None, 8192), (1 << 20, None, 32000), (32768, 500, 500)]
)
def test_claude_code_is_told_to_ask_for_output_that_fits(context, most, asked):
    settings = CLIENTS["Claude Code"](replace(EXAMPLE, context_length=context, max_output_tokens=most))
    assert f"CLAUDE_CODE_MAX_OUTPUT_TOKENS={asked}\n" in settings


@pytest.mark.parametrize("client", CLIENTS)
def test_a_context_that_is_not_known_is_left_out(client):
    settings = CLIENTS[client](replace(EXAMPLE, context_length=None))
    assert not re.search(r"None\b|null|context|CONTEXT|max_length", settings)
