"""Checks and rewrites a request, step by step. Fields that the gateway does not know pass through."""

from accounts.callers import Caller
from llmflow.core.config.schema import Limits, Model
from proxy.endpoints import Endpoint, fields
from proxy.endpoints.prepared import Body, PreparedRequest, UnknownModel, Work
from proxy.endpoints.resumable import engines_that_resume
from proxy.endpoints.rewriting.bounds import apply_bounds
from proxy.endpoints.rewriting.conversations import conversation_of
from proxy.endpoints.rewriting.isolation import Isolation
from proxy.endpoints.rewriting.media import screen_media
from proxy.endpoints.rewriting.model_checks import require_kind, require_not_retired
from proxy.endpoints.rewriting.parsing import encode, parse
from proxy.endpoints.rewriting.portability import suits_other_models
from proxy.engines.catalogue import Catalogue
from proxy.engines.own_slots import MIROSTAT_FIELDS
from proxy.errors import invalid

REMOVED_FIELDS = frozenset({
    # These could jump a queue.
    "priority", "id_slot", "service_tier",
    # These could dodge metering.
    "stream_interval", "response_fields",
    # These could reach another caller's cache, adapter or stored response.
    "cache_salt", "request_id", "session_id", "lora", "n_keep", "n_cache_reuse", "verbose",
    "kv_transfer_params", "ec_transfer_params",
    # These tune the engine itself, at the cost of everyone on it.
    "n_discard", "backend_sampling", "sse_ping_interval", "chat_format", "chat_parser", "logits_processors",
    "speculative.n_max", "speculative.n_min", "speculative.p_min", "speculative.type",
    "speculative.ngram_size_n", "speculative.ngram_size_m", "speculative.ngram_min_hits",
    # And these could carry any of the above.
    "extra_body", "extra_params", "vllm_xargs",
})  # fmt: skip
# Among `chat_template_kwargs`, vLLM gives these to the tokenizer, which would pad to any length.
_TOKENIZER_OPTIONS = ("tokenize", "padding", "max_length", "tokenizer_kwargs")
# These hold an object, or a list of them, with optional fields of its own.
_OPTION_FIELDS = frozenset({
    "tools", "tool_choice", "response_format", "stream_options", "text", "reasoning", "thinking",
    "output_config",
})  # fmt: skip
# A template writes these out as JSON.
_JSON_FIELDS = frozenset({"tools", "chat_template_kwargs", "response_format", "text", "output_config"})
# With these the client, and not the model, says how long a prompt becomes.
_RENDERING_FIELDS = frozenset({"chat_template", "mm_processor_kwargs", "media_io_kwargs"})
# An engine builds every pair of a query and a document before it runs the first.
MAX_REPEATED_BYTES = 64 * 1024 * 1024


def prepare(
    raw: bytes,
    endpoint: Endpoint,
    caller: Caller,
    catalogue: Catalogue,
    limits: Limits,
    isolation: Isolation,
    url_model: str = "",
    fallback: Model | None = None,
    conversation_hint: str = "",
) -> PreparedRequest:
    """`url_model` is the model that the base URL names, if it names one. `fallback` replaces the body's."""
    body = parse(raw)
    asked_model = fallback.name if fallback else body.get("model") or url_model
    if url_model:
        _require_same_model(asked_model, find_model(url_model, caller, catalogue), catalogue)
    model = _model_for(asked_model, caller, catalogue)
    require_kind(model, endpoint, caller, catalogue)
    batch = model.service_class == "batch" or body.get("service_tier") == "flex"

    for field in (*REMOVED_FIELDS.intersection(body), *endpoint.removed_fields):
        body.pop(field, None)
    _drop_nulls(body)
    body["model"] = model.served_name
    work = endpoint.normalise(body, model)
    if work.generates:
        apply_bounds(body, model, work)
    if "chat_template_kwargs" in body:
        for option in _TOKENIZER_OPTIONS:
            fields.options(body, "chat_template_kwargs").pop(option, None)
    require_few_sequences(work, limits)

    scope = None if model.shared_cache else isolation.scope_of(caller)
    sizes = screen_media([body.get(field) for field in endpoint.content_fields], model, scope)
    if scope:
        wants_cache = body.pop("cache_prompt", None) is not False
        work.may_reuse_slot = wants_cache and MIROSTAT_FIELDS.isdisjoint(body)
    if work.generates and not sizes.media_items:
        work.resumes_on, work.has_tools = engines_that_resume(endpoint.name, body), bool(body.get("tools"))

    request = PreparedRequest(
        model=model,
        asked_model=asked_model,
        work=work,
        batch=batch,
        body=encode(body),
        text_bytes=0 if work.free else max(0, len(raw) - sizes.inline_bytes),
        media_items=0 if work.free else sizes.media_items,
        json_bytes=0 if work.free else sizes.json_bytes,
        salt=scope.salt if scope else None,
    )
    _name_conversation(request, body, conversation_hint)
    if not work.free:
        _count_rendering(request, body)
        _count_repeats(request, body)
    if (model.fallbacks or fallback) and not url_model and suits_other_models(endpoint, body, request.body):
        request.client_body = raw
    return request


def require_few_sequences(work: Work, limits: Limits) -> None:
    if work.sequences > (limit := limits.max_sequences):
        raise invalid(
            None, f"The request needs {work.sequences} sequences and the limit is {limit}. Split it up."
        )


def _drop_nulls(body: Body) -> None:
    fields.drop_nulls(body)
    for field in _OPTION_FIELDS.intersection(body):
        for options in body[field] if isinstance(body[field], list) else [body[field]]:
            if isinstance(options, dict):
                for holder in (options, *map(options.get, ("function", "format", "json_schema"))):
                    fields.drop_nulls(holder)


def _name_conversation(request: PreparedRequest, body: Body, hint: str) -> None:
    """One vLLM leaves nothing to choose, but one llama.cpp still has its slots."""
    model = request.model
    if request.work.generates and (len(model.upstreams) != 1 or model.engine != "vllm"):
        request.conversation = conversation_of(body, hint, request.salt or "")


def _count_rendering(request: PreparedRequest, body: Body) -> None:
    """What a template makes of a request can be longer than the request."""
    if written := _JSON_FIELDS.intersection(body):
        request.json_bytes += len(encode({field: body[field] for field in written}))
        # A template may write out a whole tool for each reference to it.
        request.work.may_fill_context |= b'"tool_reference"' in request.body
    if not _RENDERING_FIELDS.isdisjoint(body) or "chat_template" in body.get("chat_template_kwargs", ()):
        request.work.may_fill_context = True


def _count_repeats(request: PreparedRequest, body: Body) -> None:
    for field, times in request.work.repeats:
        size = len(encode({"": body[field]}))
        if times * size > MAX_REPEATED_BYTES:
            message = (
                f'Once for each input, "{field}" comes to over {MAX_REPEATED_BYTES} bytes. Send less at once.'
            )
            raise invalid(field, message)
        is_json = field in _JSON_FIELDS
        sizes = screen_media([] if is_json else [body[field]], request.model, None)
        request.text_bytes += times * (size - sizes.inline_bytes)
        request.media_items += times * sizes.media_items
        request.json_bytes += times * size * is_json


def find_model(name: str, caller: Caller, catalogue: Catalogue) -> Model:
    """A model that the caller may not use looks the same as one that does not exist."""
    model = catalogue.model(name)
    if model is None or not caller.may_use(model.name):
        raise UnknownModel(name)
    require_not_retired(model, caller, catalogue)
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
