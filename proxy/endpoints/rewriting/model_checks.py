"""Refuses a call to a model that has retired or is of another kind, and says what to call instead."""

from accounts.callers import Caller
from llmflow.core.config.schema import Model
from proxy.endpoints.base import Endpoint
from proxy.engines.catalogue import Catalogue
from proxy.engines.kind_probes import PATHS
from proxy.errors import ApiError

MAX_NAMED_MODELS = 5


class ModelRefused(ApiError):
    """It comes before the request is prepared, so it carries the model for the record."""

    def __init__(self, status: int, code: str, message: str, model: Model) -> None:
        super().__init__(status, code, message, param="model")
        self.model = model


def require_not_retired(model: Model, caller: Caller, catalogue: Catalogue) -> None:
    if model.is_retired:
        others = _names([other.name for other in fallbacks_for(model, caller, catalogue)])
        advice = f"Use {others} instead." if others else "GET /v1/models lists those that you may use."
        message = f'"{model.name}" was retired on {model.retires_at:%Y-%m-%d at %H:%M} UTC. {advice}'
        raise ModelRefused(410, "model_retired", message, model)


def require_kind(model: Model, endpoint: Endpoint, caller: Caller, catalogue: Catalogue) -> None:
    if not endpoint.kind or not (kinds := catalogue.kinds_of(model)) or endpoint.kind in kinds:
        return
    fitting = [
        other.name
        for other in catalogue.models.values()
        if caller.may_use(other.name) and not other.is_retired and endpoint.kind in catalogue.kinds_of(other)
    ]
    kind = f"an {kinds[0]}" if kinds[0] == "embedding" else f"a {kinds[0]}"
    advice = f"use {_names(fitting)}" if fitting else "choose another from GET /v1/models"
    message = f'"{model.name}" is {kind} model: call it at {PATHS[kinds[0]]}. For {endpoint.path}, {advice}.'
    raise ModelRefused(400, "unsupported_endpoint", message, model)


def fallbacks_for(model: Model, caller: Caller, catalogue: Catalogue) -> list[Model]:
    """To a caller, a model that they may not use does not exist."""
    return [other for other in catalogue.fallbacks_of(model) if caller.may_use(other.name)]


def _names(names: list[str]) -> str:
    return " or ".join(f'"{name}"' for name in names[:MAX_NAMED_MODELS])
