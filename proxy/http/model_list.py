"""GET /v1/models: the models that a caller may use."""

import time
from datetime import UTC, datetime
from typing import Any

import orjson

from accounts.callers import Caller
from llmflow.core.config.schema import Model
from proxy.endpoints.rewriting.model_checks import fallbacks_for
from proxy.endpoints.rewriting.prepare import find_model
from proxy.gateway import Gateway
from proxy.http.request import AsgiRequest

# Clients expect a creation time. The start of this process is the nearest that is known.
_CREATED = int(time.time())
_CREATED_AT = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(_CREATED))


def is_for_anthropic(request: AsgiRequest) -> bool:
    return bool(request.header(b"anthropic-version"))


def describe(gateway: Gateway, request: AsgiRequest, caller: Caller, name: str, *, is_entry: bool) -> bytes:
    """With a name, only that model, and under that name."""
    catalogue = gateway.catalogue
    if name:
        entries = [_entry(find_model(name, caller, catalogue), caller, gateway) | {"id": name}]
    else:
        usable = (model for model in catalogue.models.values() if caller.may_use(model.name))
        entries = [_entry(model, caller, gateway) for model in usable if not model.is_retired]
    listing: dict[str, Any] = {"object": "list", "data": entries}
    if is_for_anthropic(request):
        for entry in entries:
            entry.update(_anthropic_fields(entry))
        ids = [entry["id"] for entry in entries] or [None]
        listing |= {"has_more": False, "first_id": ids[0], "last_id": ids[-1]}
    return orjson.dumps(
        entries[0] if is_entry else listing, option=orjson.OPT_UTC_Z | orjson.OPT_OMIT_MICROSECONDS
    )


def _anthropic_fields(entry: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "model",
        "display_name": entry["id"],
        "created_at": _CREATED_AT,
        "max_input_tokens": entry["context_length"],
        "max_tokens": entry["max_output_tokens"],
    }


def _entry(model: Model, caller: Caller, gateway: Gateway) -> dict[str, Any]:
    kinds, notices = gateway.catalogue.kinds_of(model), gateway.notices.about(model, datetime.now(UTC))
    return {
        "id": model.name,
        "object": "model",
        "created": _CREATED,
        "owned_by": "llmflow",
        "aliases": model.aliases,
        "context_length": model.context_length,
        # vLLM's name for the same, which clients written for it read.
        "max_model_len": model.context_length,
        "max_output_tokens": model.max_output_tokens,
        "kind": kinds[0] if kinds else None,
        "kinds": kinds,
        "fallbacks": [other.name for other in fallbacks_for(model, caller, gateway.catalogue)],
        "retires_at": model.retires_at,
        "notices": [
            {"text": notice.text, "starts_at": notice.starts_at, "ends_at": notice.ends_at}
            for notice in notices
        ],
    }
