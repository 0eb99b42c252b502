"""Writes LiteLLM's models as blocks for llmflow's configuration."""

import re
from decimal import Decimal, InvalidOperation
from typing import NamedTuple

from llmflow.core.config import values
from llmflow.importers.litellm.config import FROM_ENVIRONMENT, SECTIONS, Deployment, LiteLLMConfig
from llmflow.importers.litellm.routing import fallbacks_of, kind_of
from llmflow.importers.report import Report
from llmflow.importers.sources import ImportFailed
from llmflow.setup.first_config import VLLM_DEFAULT_SEQUENCES, quote

POOL = "litellm"
# The providers that speak OpenAI's API at an address of one's own, with the engine that each implies.
_ENGINES = {
    "hosted_vllm": "vllm",
    "openai": "",
    "openai_like": "",
    "text-completion-openai": "",
    "llamafile": "",
}
_PLACEHOLDERS = {"", "none", "empty"}
_PRICES = {
    "input_cost_per_token": "input_per_mtok",
    "cache_read_input_token_cost": "cached_per_mtok",
    "output_cost_per_token": "output_per_mtok",
}
_READ_PARAMETERS = {
    *("model", "custom_llm_provider", "api_base", "api_key", "max_parallel_requests"),
    *("default_api_key_rpm_limit", "default_api_key_tpm_limit", *_PRICES),
}
_READ_SETTINGS = {
    *SECTIONS,
    *("model_list", "environment_variables", "model_group_alias", "model_alias_map", "database_url"),
    *("apply_user_budget_to_team_keys", "personal_key_model_access_from_teams", "allowed_ips"),
    *("fallbacks", "default_fallbacks"),
}


class Server(NamedTuple):
    deployment: Deployment
    base_url: str
    served_name: str
    engine: str


def models_as_hcl(source: LiteLLMConfig, rate: Decimal | None, report: Report) -> str:
    """`rate` is in GPU-hours for each dollar."""
    models: dict[str, dict[str, Server]] = {}
    for deployment in source.deployments:
        if server := _server_of(deployment, source, report):
            servers = models.setdefault(deployment.name, {})
            if any(other.served_name != server.served_name for other in servers.values()):
                title = f"{deployment.name} at {server.base_url}"
                report.note("Servers that call the model otherwise than its first, which are left out", title)
            else:
                servers.setdefault(server.base_url, server)
    for name in sorted(map(str, source.settings.keys() - _READ_SETTINGS)):
        report.note("Settings that are not carried over", name)
    for alias, model in source.aliases.items():
        if model not in models or alias in models:
            report.note("Aliases that are left out", f"{alias} for {model}")
    slots: dict[str, int] = {}
    for server in (server for servers in models.values() for server in servers.values()):
        slots[server.base_url] = max(slots.get(server.base_url, 0), _slots_of(server, source))
    kinds = {name: kind_of(name, source, report) for name in models}
    fallbacks = fallbacks_of(kinds, source, report)
    key_files: dict[str, str] = {}
    blocks = [
        f'pool "{POOL}" {{\n  capacity = {sum(slots.values())} # what the servers sustain at once\n}}\n'
    ]
    for name, servers in models.items():
        first = next(iter(servers.values()))
        aliases = [alias for alias, model in source.aliases.items() if model == name and alias not in models]
        attributes = {
            "pool": quote(POOL),
            "upstream_model": first.served_name != name and quote(first.served_name),
            "engine": first.engine and quote(first.engine),
            "kind": (kind := kinds[name]) and quote(kind),
            "aliases": _list_of(aliases),
            "fallbacks": _list_of(fallbacks[name]),
        }
        lines = [f"{attribute:14} = {value}" for attribute, value in attributes.items() if value]
        lines += _cost_block(first.deployment, source, rate, report)
        for number, server in enumerate(servers.values(), start=1):
            lines += [f'upstream "server{number}" {{', f"  base_url   = {quote(server.base_url)}"]
            lines += [f"  max_active = {slots[server.base_url]}", *_key_line(server, key_files, report), "}"]
        blocks.append("\n".join([f"model {quote(name)} {{", *(f"  {line}" for line in lines), "}\n"]))
    return "\n".join(blocks) if models else ""


def _list_of(names: list[str]) -> str:
    return f"[{', '.join(map(quote, names))}]" if names else ""


def _server_of(deployment: Deployment, source: LiteLLMConfig, report: Report) -> Server | None:
    name, parameters = deployment.name, deployment.parameters
    model = source.text(parameters.get("model"), f"the model of {name}")
    provider = source.text(parameters.get("custom_llm_provider"), f"the provider of {name}")
    if not provider:
        provider = model.partition("/")[0] if "/" in model else "openai"
    if "*" in name + model:
        report.note("Wildcard models, for which each model needs its own block", name)
        return None
    if deployment.info.get("team_id") or deployment.info.get("blocked"):
        report.note("Servers that are blocked or one team's own, which are left out", name)
        return None
    if provider not in _ENGINES or not parameters.get("api_base"):
        report.note(
            "Models that are not on an engine of your own, which are left out", f"{name} ({provider})"
        )
        return None
    try:
        base_url = values.engine_url(source.text(parameters["api_base"], f"the api_base of {name}"))
    except ValueError as error:
        raise ImportFailed(f"the api_base of {name} {error}") from None
    if unread := sorted(map(str, parameters.keys() - _READ_PARAMETERS)):
        report.note("Parameters of models that are not carried over", f"{name}: {', '.join(unread)}")
    return Server(deployment, base_url, model.removeprefix(f"{provider}/") or name, _ENGINES[provider])


def _slots_of(server: Server, source: LiteLLMConfig) -> int:
    stated = _number(server.deployment, "max_parallel_requests", source)
    return int(stated or 0) or VLLM_DEFAULT_SEQUENCES


def _cost_block(
    deployment: Deployment, source: LiteLLMConfig, rate: Decimal | None, report: Report
) -> list[str]:
    stated = {ours: _number(deployment, theirs, source) for theirs, ours in _PRICES.items()}
    prices = {name: price for name, price in stated.items() if price is not None}
    if not (prices and rate):
        why = "whose prices need --gpu-hours-per-dollar" if prices else "with no price"
        report.note(f"Models {why}; a million tokens cost a GPU-hour until you set one", deployment.name)
        return []
    lines = (f"  {name:15} = {(price * rate).scaleb(6).normalize():f}" for name, price in prices.items())
    return ["cost {", *lines, "}"]


def _number(deployment: Deployment, name: str, source: LiteLLMConfig) -> Decimal | None:
    what = f"the {name} of {deployment.name}"
    if not (text := source.text(deployment.parameters.get(name, deployment.info.get(name)), what)):
        return None
    try:
        if 0 <= (number := Decimal(text)) < 10**6:
            return number
    except InvalidOperation:
        pass
    raise ImportFailed(f"{what} must be a number from 0 to a million, with a point for its decimals")


def _key_line(server: Server, key_files: dict[str, str], report: Report) -> list[str]:
    """The key itself is never printed. Servers that share one share its file."""
    if (key := str(server.deployment.parameters.get("api_key") or "")).lower() in _PLACEHOLDERS:
        return []
    if key not in key_files:
        key_files[key] = f"secrets/engine-{len(key_files) + 1}.key"
        variable = re.fullmatch(rf"{FROM_ENVIRONMENT}(\w+)", key)
        held = (
            f"${variable[1]}" if variable else f"the api_key of {server.deployment.name} at {server.base_url}"
        )
        report.note("Files that you must create, for the engines' keys", f"{key_files[key]} with {held}")
    return [f"  key_file   = {quote(key_files[key])}"]
