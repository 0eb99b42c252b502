"""Reads `config.yaml`. No message quotes the file, which may hold the engines' keys."""

import os
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from llmflow.importers.sources import ImportFailed, check_decoded, read_text

MAX_FILES = 100
FROM_ENVIRONMENT = "os.environ/"
SECTIONS = ("general_settings", "litellm_settings", "router_settings")
# For what an editor or a web page leaves in a file, mostly unseen.
_HINTS = {
    "\t": "indent with spaces, not tabs",
    "\N{NO-BREAK SPACE}": "replace its no-break spaces with plain ones",
    "```": "remove the lines of backticks",
}


@dataclass
class Deployment:
    """One entry of `model_list`."""

    name: str
    parameters: dict[str, Any]
    info: dict[str, Any]


@dataclass
class LiteLLMConfig:
    deployments: list[Deployment] = field(default_factory=list)
    # Each other name of a model, with the model.
    aliases: dict[str, str] = field(default_factory=dict)
    # What the `SECTIONS` hold, and the file's other parts.
    settings: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)

    def text(self, value: object, what: str) -> str:
        """A value that may stand for an environment variable."""
        if isinstance(value, dict | list):
            raise ImportFailed(f"in LiteLLM's configuration, {what} must be text")
        text = "" if value is None else str(value).strip()
        if text.startswith(FROM_ENVIRONMENT):
            name = text.removeprefix(FROM_ENVIRONMENT)
            if not (text := str(self.environment.get(name) or os.environ.get(name, ""))):
                raise ImportFailed(f"set the environment variable {name}, from which LiteLLM takes {what}")
        return check_decoded(unicodedata.normalize("NFC", text), "LiteLLM's configuration")


def read_config(path: Path) -> LiteLLMConfig:
    document = _with_includes(path)
    if not document.keys() & {"model_list", *SECTIONS}:
        raise ImportFailed(f"{path} is not LiteLLM's configuration: it has no model_list")
    found = LiteLLMConfig(environment=_part(document, "environment_variables", dict))
    for section in SECTIONS:
        found.settings |= _part(document, section, dict)
    for number, entry in enumerate(_part(document, "model_list", list), start=1):
        if not isinstance(entry, dict) or not (name := found.text(entry.get("model_name"), "a model_name")):
            raise ImportFailed(f"entry {number} of model_list has no model_name")
        parts = (_part(entry, part, dict) for part in ("litellm_params", "model_info"))
        found.deployments.append(Deployment(name, *parts))
    for setting in ("model_group_alias", "model_alias_map"):
        for alias, target in _part(found.settings, setting, dict).items():
            model = target.get("model") if isinstance(target, dict) else target
            found.aliases[found.text(alias, setting)] = found.text(model, setting)
    found.settings |= document
    return found


def _with_includes(path: Path) -> dict[str, Any]:
    """An included file adds to each list, and replaces anything else."""
    merged: dict[str, Any] = {}
    paths = [path.resolve()]
    for current in paths:
        document = _load(current)
        included = document.pop("include", None) or []
        for name in included if isinstance(included, list) else [included]:
            if (other := (current.parent / str(name)).resolve()) not in paths:
                paths.append(other)
        if len(paths) > MAX_FILES:
            raise ImportFailed(f"{path} includes more than {MAX_FILES} files")
        for name, part in document.items():
            are_lists = isinstance(part, list) and isinstance(merged.get(name), list)
            merged[name] = merged[name] + part if are_lists else part
    return merged


def _load(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        document = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        where = f" at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        near = "\n".join(text.split("\n")[max(mark.line - 1, 0) : mark.line + 1]) if mark else ""
        hint = next((f"; {hint}" for stray, hint in _HINTS.items() if stray in near), "")
        raise ImportFailed(f"{path} is not valid YAML{where}{hint}") from None
    if not isinstance(document, dict):
        raise ImportFailed(f"{path} is not LiteLLM's configuration: it has no model_list")
    return document


def _part(parent: dict[str, Any], name: str, kind: type) -> Any:
    if not isinstance(part := parent.get(name) or kind(), kind):
        shape = "a list" if kind is list else "a mapping"
        raise ImportFailed(f"in LiteLLM's configuration, {name} must be {shape}")
    return part


def texts_in(value: object) -> list[str]:
    return [str(each) for each in value] if isinstance(value, list) else []
