"""Finds the rate limits in LiteLLM's rows. A limit of 0 allows nothing."""

from llmflow.importers.litellm.database import Row, mapping
from llmflow.importers.litellm.model_lists import ModelLists
from llmflow.importers.wanted import Limits, Models, lowest

SHARED = "Rate limits that several keys shared, and that now hold for each member or key"
MAX_LIMIT = 2**31 - 1

_COLUMNS = {"rpm": "rpm_limit", "tpm": "tpm_limit", "max_inflight": "max_parallel_requests"}


def limits_in(row: Row) -> Limits:
    return {name: _bounded(row[column]) for name, column in _COLUMNS.items() if row.get(column) is not None}


def limits_on_models(row: Row, models: Models, lists: ModelLists) -> Limits:
    """A key here has one limit for all its models, so it gets the lowest of theirs."""
    found = []
    for name in ("rpm", "tpm"):
        setting = f"model_{name}_limit"
        for theirs, limit in (
            mapping(mapping(row.get("metadata")).get(setting)) | mapping(row.get(setting))
        ).items():
            if (
                limit is not None
                and (model := lists.model_named(theirs))
                and (models is None or model in models)
            ):
                found.append({name: _bounded(limit)})
    return lowest(*found)


def _bounded(limit: int | str) -> int:
    return min(max(int(limit), 0), MAX_LIMIT)
