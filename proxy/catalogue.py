"""The models that a caller may use."""

import time
from typing import Any

import orjson

from accounts.callers import Caller
from llmflow.core.config import Config
from llmflow.core.config.schema import Model
from proxy.errors import ApiError

PATH = "/v1/models"

# OpenAI's clients expect a creation time. The start of this process is the nearest that is known.
_CREATED = int(time.time())


def find_model(name: str, caller: Caller, config: Config) -> Model:
    """A model that the caller's team may not use looks the same as one that does not exist."""
    model = config.models_by_name.get(name)
    if model is None or not caller.may_use(model.name):
        message = f"The model {name[:200]!r} does not exist. GET {PATH} lists those that you may use."
        raise ApiError(404, "model_not_found", message, param="model", quotes_request=True)
    return model


def describe(path: str, caller: Caller, config: Config) -> bytes:
    if name := path.removeprefix(PATH).removeprefix("/"):
        return orjson.dumps(_entry(find_model(name, caller, config)) | {"id": name})
    models = [_entry(model) for model in config.models.values() if caller.may_use(model.name)]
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
