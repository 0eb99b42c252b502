"""Turns what a client sent into what an engine may be given. Unknown fields pass through."""

from accounts.callers import Caller
from llmflow.config import Config
from proxy.catalogue import find_model
from proxy.endpoints import Endpoint
from proxy.engines import ENGINES
from proxy.errors import invalid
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
    if not isinstance(asked_model := body.get("model"), str):
        raise invalid(
            "model", '"model" is required, as a string. GET /v1/models lists those that you may use.'
        )
    model = find_model(asked_model, caller, config)
    engine = ENGINES[model.engine]
    batch = model.service_class == "batch" or body.get("service_tier") == "flex"

    for field in REMOVED_FIELDS.intersection(body):
        del body[field]
    body["model"] = model.served_name
    work = endpoint.normalise(body, model, engine)
    if work.sequences > (limit := config.limits.max_sequences):
        raise invalid(
            None, f"The request needs {work.sequences} sequences and the limit is {limit}. Split it up."
        )

    tenant = isolation.tenant_of(caller)
    media = screen_media([body.get(field) for field in endpoint.content_fields], model, tenant)
    if tenant:
        body |= {"cache_salt": tenant.salt} if engine.honours_cache_salt else {"cache_prompt": False}

    return Request(
        endpoint=endpoint,
        model=model,
        engine=engine,
        asked_model=asked_model,
        work=work,
        batch=batch,
        body=encode(body),
        text_bytes=max(0, len(raw) - media.inline_bytes),
        media_items=media.items,
    )
