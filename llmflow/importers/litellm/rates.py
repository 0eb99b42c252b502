"""Finds the rate limits in LiteLLM's rows. A limit of 0 allows nothing."""

from collections.abc import Iterable
from typing import Any

from llmflow.importers.litellm.config import LiteLLMConfig
from llmflow.importers.litellm.database import Row, mapping
from llmflow.importers.litellm.model_lists import ModelLists
from llmflow.importers.wanted import Limits, Models, lowest

SHARED = "Rate limits that several keys shared, and that now hold for each member or key"
MAX_LIMIT = 2**31 - 1

_COLUMNS = {"rpm": "rpm_limit", "tpm": "tpm_limit", "max_inflight": "max_parallel_requests"}
_ON_MODELS = {
    "model_rpm_limit": "rpm",
    "model_tpm_limit": "tpm",
    "model_itpm_limit": "tpm",
    "model_otpm_limit": "tpm",
}


def limits_in(row: Row) -> Limits:
    return {name: _bounded(row[column]) for name, column in _COLUMNS.items() if row.get(column) is not None}


def limits_on_models(row: Row, models: Models, lists: ModelLists) -> Limits:
    stated = [
        (model, name, limit)
        for setting, name in _ON_MODELS.items()
        for holder in (row, mapping(row.get("metadata")))
        for model, limit in mapping(holder.get(setting)).items()
    ]
    for model, budget in mapping(row.get("model_max_budget")).items():
        stated += ((model, name, limit) for name, limit in limits_in(mapping(budget)).items())
    return _lowest_on(stated, models, lists)


def defaults_on_models(source: LiteLLMConfig, models: Models, lists: ModelLists) -> Limits:
    """What servers allow each key, unless it or its team has a limit on models."""
    stated = [
        (each.name, name, source.text(each.parameters[setting], f"the {setting} of {each.name}") or None)
        for each in source.deployments
        for name in ("rpm", "tpm")
        if (setting := f"default_api_key_{name}_limit") in each.parameters
    ]
    return _lowest_on(stated, models, lists)


def _lowest_on(stated: Iterable[tuple[str, str, Any]], models: Models, lists: ModelLists) -> Limits:
    """A key here has one limit for all its models, so it gets the lowest of theirs."""
    found = (
        {name: _bounded(limit)}
        for theirs, name, limit in stated
        if limit is not None and (model := lists.model_named(theirs)) and (models is None or model in models)
    )
    return lowest(*found)


def _bounded(limit: int | str) -> int:
    return min(max(int(limit), 0), MAX_LIMIT)
