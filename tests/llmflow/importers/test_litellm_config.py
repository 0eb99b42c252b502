import json
import unicodedata
from decimal import Decimal

import pytest
from django.core.management import CommandError

from tests.llmflow.importers.commands import CAPTURES, run

YAML = (CAPTURES / "litellm-config.yaml").read_text()


@pytest.fixture
def convert(tmp_path):
    def convert(text=YAML, **how_saved):
        (tmp_path / "config.yaml").write_text(text, **how_saved)
        return run(
            "import_litellm", "--litellm-config", tmp_path / "config.yaml", "--gpu-hours-per-dollar=0.5"
        )

    return convert


def test_the_models_load_as_configuration_and_no_secret_is_printed(convert, configure, tmp_path):
    hcl, report = convert()
    (tmp_path / "secrets").mkdir()
    (tmp_path / "secrets/engine-1.key").write_text("secret-of-the-engine")
    loaded = configure(hcl)
    chat = loaded.models["chat"]
    assert loaded.model_names == {"chat": "chat", "gpt-4o": "chat", "modèle": "modèle", "hidden": "modèle"}
    assert (chat.served_name, chat.engine) == ("org/llama-8b", "vllm")
    assert (chat.cost.input_per_mtok, chat.cost.output_per_mtok) == (Decimal("0.05"), Decimal("0.2"))
    servers = [(each.base_url, each.max_active, each.key_file.path.name) for each in chat.upstreams.values()]
    assert servers == [
        (f"http://gpu{n}.example:8000", most, "engine-1.key") for n, most in ((1, 32), (2, 16))
    ]
    assert all(left_out in report for left_out in ("claude (anthropic)", "claude for chat", "master_key"))
    assert "secret-" not in hcl + report


def test_modes_become_kinds_and_only_sound_fallbacks_are_kept(convert, configure):
    modes = {"big": "chat", "small": "completion", "plain": "", "bge": "embedding", "art": "image_generation"}
    entries = [
        {
            "model_name": name,
            "litellm_params": {"model": "hosted_vllm/m", "api_base": f"http://{name}.example"},
            "model_info": {"mode": mode or None},
        }
        for name, mode in modes.items()
    ]
    fallbacks = [{"big": ["tiny", "bge", "gone", {"model": "plain"}]}, {"big": ["art"]}, {"*": ["small"]}]
    settings = {"fallbacks": fallbacks, "model_group_alias": {"tiny": "small"}}
    hcl, report = convert(json.dumps({"model_list": entries, "litellm_settings": settings}))
    assert {name: (each.kind, each.fallbacks) for name, each in configure(hcl).models.items()} == {
        "big": ("chat", ("small", "plain")),
        "small": ("chat", ()),
        "plain": (None, ("small",)),
        "bge": ("embedding", ()),
        "art": (None, ("small",)),
    }
    for left_out in ("bge for big", "gone for big", "small for bge", "art: image_generation"):
        assert left_out in report


@pytest.mark.parametrize("info", ["team_id: t", "blocked: true"])
def test_a_server_that_was_blocked_or_one_teams_own_is_not_opened_to_all(convert, info):
    hcl, report = convert(YAML.replace("access_groups: [general]", info))
    assert "gpu1" not in hcl and "gpu2" in hcl and "blocked or one team's own" in report


def test_accounts_are_not_imported_without_the_settings_that_bind_them(tmp_path):
    with pytest.raises(CommandError, match="required: --litellm-config"):
        run("import_litellm", "--database-url-file", tmp_path / "url")


def test_a_file_reads_the_same_from_windows_in_parts_and_with_variables(convert, tmp_path, monkeypatch):
    clean = convert()
    assert convert(encoding="utf-8-sig", newline="\r\n") == clean
    assert convert(unicodedata.normalize("NFD", YAML)) == clean
    monkeypatch.setenv("GPU3", "http://gpu3.example:8080")
    assert convert(YAML.replace("http://gpu3.example:8080", "os.environ/GPU3")) == clean
    first, start, rest = YAML.partition("  - model_name: modèle")
    (tmp_path / "more.yaml").write_text(f"include: [config.yaml]\nmodel_list:\n{start}{rest}")
    assert convert(first + "include: [more.yaml]") == clean


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        (YAML.replace("api_key: secret", 'api_key: "a" secret'), "utf-8", "not valid YAML at line 7$"),
        (YAML.replace("      model:", "\tmodel:"), "utf-8", "line 5; indent with spaces"),
        (YAML.replace("http://gpu1", "http://me:secret-@gpu1"), "utf-8", "the api_base of chat"),
        (YAML.replace("http://gpu3.example:8080", "os.environ/UNSET"), "utf-8", "variable UNSET"),
        (YAML.replace("0.0000004", "0,0000004"), "utf-8", "output_cost_per_token of chat must be a number"),
        (YAML.replace("model_name: ", "model_name:\xa0"), "utf-8", "no-break spaces"),
        (YAML.replace("[{chat: [claude]}]", "claude"), "utf-8", "fallbacks must be a list like"),
        ("services: {}", "utf-8", "has no model_list"),
        (YAML, "utf-16", "save it as UTF-8"),
        (YAML, "cp1252", "save the file as UTF-8"),
    ],
    ids=range(10),
)
def test_a_bad_file_gets_one_line_that_quotes_no_secret(convert, text, encoding, message):
    with pytest.raises(CommandError, match=message) as refusal:
        convert(text, encoding=encoding)
    assert "secret-" not in str(refusal.value) and "\n" not in str(refusal.value)
