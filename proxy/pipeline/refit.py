"""Brings a request that has not yet been answered up to date with a reload."""

from accounts.callers import Caller
from llmflow.core.config.schema import Model
from proxy.endpoints import Endpoint
from proxy.endpoints.prepared import PreparedRequest
from proxy.endpoints.rewriting.bounds import apply_bounds
from proxy.endpoints.rewriting.media import screen_media
from proxy.endpoints.rewriting.model_checks import require_kind, require_not_retired
from proxy.endpoints.rewriting.parsing import decode, encode
from proxy.endpoints.rewriting.prepare import find_model
from proxy.pipeline.parts import Parts


def refit(request: PreparedRequest, endpoint: Endpoint, caller: Caller, parts: Parts) -> None:
    """Does again, in place, the rewriting that rests on the file. Raises what a new request would get.

    The client's own body is gone by now. So an output limit can only fall, which its advance still covers.
    """
    was, model = request.model, parts.catalogue.model(request.asked_model)
    if model is None or was.name not in (model.name, *model.aliases):
        # Only now are the rights looked at again: after a rename, the caller's list holds the former name.
        model = find_model(request.asked_model, caller, parts.catalogue)
    require_not_retired(model, caller, parts.catalogue)
    require_kind(model, endpoint, caller, parts.catalogue)
    scope = None if model.shared_cache else parts.isolation.scope_of(caller)
    salt, work, cap = scope.salt if scope else None, request.work, model.max_output_tokens
    is_over_cap = cap and work.generates and (work.max_tokens is None or work.max_tokens > cap)
    is_same = salt == request.salt and _rewriting_of(model) == _rewriting_of(was)
    if request.body and (is_over_cap or not is_same):
        body = decode(request.body)
        body["model"] = model.served_name
        if is_over_cap:
            field = "max_output_tokens" if endpoint.name == "responses" else "max_tokens"
            work.added_limit = field if work.max_tokens is None else work.added_limit
            body[field] = work.max_tokens = cap
        if work.generates:
            apply_bounds(body, model, work)
        contents = [body.get(field) for field in endpoint.content_fields]
        screen_media(contents, model, None if salt == request.salt else scope)
        if scope:
            body.pop("cache_prompt", None)
        request.body = encode(body)
    request.model, request.salt = model, salt


def _rewriting_of(model: Model) -> tuple[object, ...]:
    return model.served_name, model.media_hosts, model.context_length, model.max_logprobs
