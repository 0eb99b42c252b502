"""GET /v1/models: the models that a caller may use."""

import time
from typing import Any

import orjson

from accounts.callers import Caller
from llmflow.core.config.schema import Model
from proxy.endpoints.rewriting.prepare import find_model
from proxy.gateway import Gateway
from proxy.http.request import AsgiRequest

PATH = "/v1/models"

# OpenAI's clients expect a creation time. The start of this process is the nearest that is known.
_CREATED = int(time.time())


async def describe(gateway: Gateway, request: AsgiRequest, caller: Caller) -> bytes:
    catalogue = gateway.catalogue
    if name := request.path.removeprefix(PATH).removeprefix("/"):
        return orjson.dumps(_entry(find_model(name, caller, catalogue)) | {"id": name})
    models = [_entry(model) for model in catalogue.models.values() if caller.may_use(model.name)]
    return orjson.dumps({"object": "list", "data": models})


def _entry(model: Model) -> dict[str, Any]:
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
    }
