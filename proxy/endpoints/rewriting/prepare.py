"""Checks and rewrites a request, step by step. Fields that the gateway does not know pass through."""

from accounts.callers import Caller
from llmflow.core.config.schema import Limits, Model
from proxy.endpoints import Endpoint
from proxy.endpoints.prepared import PreparedRequest
from proxy.endpoints.rewriting.isolation import Isolation
from proxy.endpoints.rewriting.media import screen_media
from proxy.endpoints.rewriting.parsing import encode, parse
from proxy.engines.catalogue import Catalogue
from proxy.errors import ApiError, invalid

REMOVED_FIELDS = frozenset({
    # These could jump a queue.
    "priority", "id_slot", "service_tier",
    # These could dodge metering.
    "stream_interval", "response_fields",
    # These could reach another caller's cache, adapter or stored response.
    "cache_salt", "request_id", "session_id", "lora", "n_keep", "n_cache_reuse", "verbose",
    "kv_transfer_params", "ec_transfer_params",
    # And these could carry any of the above.
    "extra_body", "extra_params", "vllm_xargs",
})  # fmt: skip


def prepare(
    raw: bytes,
    endpoint: Endpoint,
    caller: Caller,
    catalogue: Catalogue,
    limits: Limits,
    isolation: Isolation,
    url_model: str = "",
) -> PreparedRequest:
    """`url_model` is the model that the base URL names, if it names one."""
    body = parse(raw)
    asked_model = body.get("model") or url_model
    if url_model:
        _require_same_model(asked_model, find_model(url_model, caller, catalogue), catalogue)
    model = _model_for(asked_model, caller, catalogue)
    batch = model.service_class == "batch" or body.get("service_tier") == "flex"

    for field in (*REMOVED_FIELDS.intersection(body), *endpoint.removed_fields):
        body.pop(field, None)
    body["model"] = model.served_name
    work = endpoint.normalise(body, model)
    if work.sequences > (limit := limits.max_sequences):
        raise invalid(
            None, f"The request needs {work.sequences} sequences and the limit is {limit}. Split it up."
        )

    scope = None if model.shared_cache else isolation.scope_of(caller)
    media = screen_media([body.get(field) for field in endpoint.content_fields], model, scope)
    if scope:
        body.pop("cache_prompt", None)

    return PreparedRequest(
        model=model,
        asked_model=asked_model,
        work=work,
        batch=batch,
        body=encode(body),
        text_bytes=0 if work.free else max(0, len(raw) - media.inline_bytes),
        media_items=0 if work.free else media.items,
        salt=scope.salt if scope else None,
    )


def find_model(name: str, caller: Caller, catalogue: Catalogue) -> Model:
    """A model that the caller's team may not use looks the same as one that does not exist."""
    model = catalogue.model(name)
    if model is None or not caller.may_use(model.name):
        message = f"The model {name[:200]!r} does not exist. GET /v1/models lists those that you may use."
        raise ApiError(404, "model_not_found", message, param="model", quotes_request=True)
    return model


def _model_for(name: object, caller: Caller, catalogue: Catalogue) -> Model:
    if not name or not isinstance(name, str):
        raise invalid(
            "model", '"model" is required, as a string. GET /v1/models lists those that you may use.'
        )
    return find_model(name, caller, catalogue)


def _require_same_model(name: object, of_url: Model, catalogue: Catalogue) -> None:
    """Otherwise a client could send one model the token IDs of another."""
    if not isinstance(name, str) or catalogue.model_names.get(name) != of_url.name:
        raise invalid(
            "model", f'This base URL serves only "{of_url.name}". Send that as "model", or leave "model" out.'
        )
