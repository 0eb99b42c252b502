"""Turns what a client sent into what an engine may be given. Unknown fields pass through."""

from accounts.callers import Caller
from llmflow.core.config import Config
from llmflow.core.config.schema import Model
from proxy.catalogue import find_model
from proxy.endpoints import Endpoint
from proxy.engines import ENGINES
from proxy.errors import ApiError, invalid
from proxy.request import Request
from proxy.rewrite.isolation import Isolation
from proxy.rewrite.media import screen_media
from proxy.rewrite.parsing import encode, parse

REMOVED_FIELDS = frozenset({
    # These could jump a queue.
    "priority", "id_slot", "service_tier",
    # These could dodge metering.
    "stream_interval", "response_fields",
    # These could reach another tenant's cache, adapter or stored response.
    "cache_salt", "request_id", "session_id", "lora", "n_keep", "n_cache_reuse", "verbose",
    "kv_transfer_params", "ec_transfer_params",
    # And these could carry any of the above.
    "extra_body", "extra_params", "vllm_xargs",
})  # fmt: skip


def prepare(raw: bytes, endpoint: Endpoint, caller: Caller, config: Config, isolation: Isolation) -> Request:
    body = parse(raw)
    asked_model = body.get("model", "")
    model = _model_for(endpoint, asked_model, caller, config)
    engine = ENGINES[model.engine]
    batch = model.service_class == "batch" or body.get("service_tier") == "flex"

    for field in (*REMOVED_FIELDS.intersection(body), *endpoint.removed_fields):
        body.pop(field, None)
    body["model"] = model.served_name
    work = endpoint.normalise(body, model, engine)
    if work.sequences > (limit := config.limits.max_sequences):
        raise invalid(
            None, f"The request needs {work.sequences} sequences and the limit is {limit}. Split it up."
        )

    tenant = isolation.tenant_of(caller)
    media = screen_media([body.get(field) for field in endpoint.content_fields], model, tenant)
    if cache_off := bool(tenant) and not engine.honours_cache_salt:
        endpoint.switch_cache_off(body)
    elif tenant:
        body["cache_salt"] = tenant.salt

    return Request(
        endpoint=endpoint,
        model=model,
        engine=engine,
        asked_model=asked_model,
        work=work,
        batch=batch,
        body=encode(body),
        text_bytes=0 if work.free else max(0, len(raw) - media.inline_bytes),
        media_items=0 if work.free else media.items,
        cache_off=cache_off,
    )


def _model_for(endpoint: Endpoint, name: object, caller: Caller, config: Config) -> Model:
    if not name or not isinstance(name, str):
        raise invalid(
            "model", '"model" is required, as a string. GET /v1/models lists those that you may use.'
        )
    model = find_model(name, caller, config)
    if model.engine not in endpoint.engines:
        message = f'"{model.name}" runs on {model.engine}, which has no {endpoint.path}. Use another model.'
        raise ApiError(400, "unsupported_endpoint", message, param="model")
    return model
