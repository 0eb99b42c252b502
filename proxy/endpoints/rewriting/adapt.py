"""Fits a prepared request to the server that an attempt has been given, or refuses it there."""

import asyncio
from functools import partial

import orjson

from proxy.endpoints import heavy_json
from proxy.endpoints.base import Endpoint
from proxy.endpoints.fields import drop_nulls
from proxy.endpoints.prepared import AUDIO_TEXTS, Body, PreparedRequest
from proxy.endpoints.rewriting.added_limit import fit_limit
from proxy.endpoints.rewriting.choices import require_fitting_prompts
from proxy.endpoints.rewriting.grammar import grammar_and_patterns, may_have_grammar, read_demands
from proxy.endpoints.rewriting.llamacpp import fit_to_llamacpp
from proxy.endpoints.rewriting.parsing import decode, encode
from proxy.engines.cache_probes import Cache
from proxy.engines.doubts import SGLANG, is_unknown
from proxy.engines.failures import Fault, UpstreamFailure
from proxy.engines.kinds import LLAMACPP, WHISPERCPP, isolating_fields
from proxy.engines.own_slots import MARK_FIELD, clear_slot, holds_own_prompt, mark_of
from proxy.engines.resuming import Progress
from proxy.engines.servers import Server
from proxy.errors import ApiError, invalid

# How long a request that could go as a chat waits to learn whether it has to.
PATIENCE_SECONDS = 5


async def adapt(
    request: PreparedRequest,
    endpoint: Endpoint,
    server: Server,
    priority: int,
    person: str,
    progress: Progress | None = None,
    engine_slot: int | None = None,
    may_reuse: bool = False,
) -> tuple[str, bytes]:
    """Returns the path and the body to send. An empty body is sent as a GET.

    With `progress`, the answer can be paused, and goes on from what that has kept. The last two are the
    scheduler's word on llama.cpp's slots.
    """
    model = request.model.served_name
    rests_on_probe = request.salt and endpoint.name in LLAMACPP.needs_probe
    if not server.was_reached and (rests_on_probe or not server.is_identified):
        await server.learn()
    engine = request.engine = server.engine
    if engine.name not in endpoint.engines:
        raise _unsupported(f'"{request.model.name}" runs on {engine.name}, which has no {endpoint.path}.')
    if endpoint.takes_audio:
        await _require_isolated_texts(request, server)
        path, form = endpoint.for_engine(request)
        return server.facts.audio_path or path, form
    if rests_on_probe and not server.is_identified:
        raise _unchecked()
    if (engine.crashes_on_bad_grammar or not server.facts.engine) and may_have_grammar(request.body):
        await _check_grammar(request, server, person)
    # SGLang runs the highest first, which is a borrower's.
    added: dict[str, object] = {"priority": 0 if server.facts.stranger == SGLANG else priority}
    if request.salt:
        added |= isolating_fields(request.salt)
        request.as_chat = endpoint.can_go_as_chat and not await _is_proved_isolated(model, endpoint, server)
        await _require_isolation(request, "chat" if request.as_chat else endpoint.name, server)
    rewrites = (
        endpoint.rewrites_for_engine or request.as_chat or request.work.is_beyond_llamacpp or request.room_on
    )
    # Every stream asks for what llama.cpp needs.
    if progress and engine is not LLAMACPP:
        added |= progress.asks_for
    if progress and progress.kept:
        resume = partial(_resume, request, progress)
        path, body = endpoint.path, await heavy_json.work_on(request.body, resume, whose=person)
    elif rewrites:
        rewrite = partial(_rewrite, request, endpoint, server)
        path, body = await heavy_json.work_on(request.body, rewrite, whose=person)
    else:
        path, body = endpoint.for_engine(request)
    await _check_choices(request, endpoint, body, server, person)
    # Last, so that little time passes between looking at the slot and taking it.
    added |= await _pin(request, server, engine_slot, may_reuse)
    return path, body and b"".join([orjson.dumps(added)[:-1], b",", memoryview(body)[1:]])


async def _pin(request: PreparedRequest, server: Server, slot: int | None, may_reuse: bool) -> Body:
    """The fields that send it to that slot, and that switch the cache on if the slot is its scope's."""
    if slot is None:
        return {}
    if not request.salt:
        return {"id_slot": slot}
    mark = mark_of(request.salt)
    is_own = may_reuse and await holds_own_prompt(server.client, server.key, server.facts, slot, mark)
    may_mark = is_own or await clear_slot(server.client, server.key, slot)
    # The engine fetches media before it takes the slot, for as long as their host likes.
    may_dawdle = request.media_items and request.model.media_hosts
    if may_dawdle or not (may_mark and request.work.may_reuse_slot):
        return {"id_slot": slot}
    return {"id_slot": slot, MARK_FIELD: mark, "cache_prompt": is_own and server.own_slots > 0}


def _rewrite(request: PreparedRequest, endpoint: Endpoint, server: Server) -> tuple[str, bytes]:
    path, body = endpoint.for_engine(request)
    if request.work.is_beyond_llamacpp and request.engine is LLAMACPP and not request.as_chat:
        fit_to_llamacpp(fitted := decode(body), endpoint.name)
    elif server.name in request.room_on:
        fit_limit(fitted := decode(body), request, server)
    else:
        return path, body
    return path, encode(fitted)


def _resume(request: PreparedRequest, progress: Progress) -> bytes:
    body = decode(request.body)
    # A server has refused the limit that the gateway added, since the context ends before it.
    if request.room_on:
        body["max_tokens"] = min(filter(None, request.room_on.values()), default=None)
        drop_nulls(body)
    progress.resume(body)
    return encode(body)


async def _check_grammar(request: PreparedRequest, server: Server, person: str) -> None:
    body, model = request.body, request.model.served_name
    grammar, patterns = await heavy_json.work_on(body, partial(grammar_and_patterns, body), whose=person)
    # A long grammar takes long enough to read to stall others' streams, and to hold up their bodies.
    demands = await asyncio.to_thread(read_demands, grammar, patterns)
    demands.check_ids(server.facts.vocabulary_sizes.get(server.facts.name_of(model)))
    if server.engine.crashes_on_bad_grammar and (demands.tokens or demands.characters):
        if (vocabulary := await server.find_vocabulary(model)) is None:
            raise _unchecked()
        demands.check(vocabulary)


async def _check_choices(
    request: PreparedRequest, endpoint: Endpoint, body: bytes, server: Server, person: str
) -> None:
    # Its tokenizer does not count media, which its template would fetch a second time.
    if request.engine is LLAMACPP and request.work.choices > 1 and not request.media_items:
        model = request.model.served_name
        try:
            await require_fitting_prompts(body, endpoint.name == "chat", model, server, person)
        except OSError:
            raise _unchecked() from None


async def _is_proved_isolated(model: str, endpoint: Endpoint, server: Server) -> bool:
    if not server.facts.engine or endpoint.name not in server.engine.needs_probe:
        return False
    return await server.find_cache(model, endpoint.name, PATIENCE_SECONDS) is Cache.ISOLATED


async def _require_isolation(request: PreparedRequest, endpoint: str, server: Server) -> None:
    cache = server.cache_of(model := request.model.served_name, endpoint)
    needs_probe = endpoint in server.engine.needs_probe or (
        request.work.generates and is_unknown(server.facts)
    )
    if needs_probe and not (cache := await server.find_cache(model, endpoint)):
        raise _unchecked()
    if cache is Cache.SHARED:
        raise _unsupported(
            f'On {endpoint}, the server of "{request.model.name}" would let others learn what you send. '
            "Its operator can see why with `llmflow doctor`."
        )


async def _require_isolated_texts(request: PreparedRequest, server: Server) -> None:
    """vLLM takes no salt with audio, and some models put these before the samples, which mark the scope."""
    name = next(filter(decode(request.body).get, AUDIO_TEXTS), None)
    if not (name and request.salt) or request.engine is WHISPERCPP:
        return
    if not (cache := await server.find_unsalted_cache()):
        raise _unchecked()
    if cache is Cache.SHARED:
        raise invalid(
            name,
            f'Leave out "{name}": the server of "{request.model.name}" could let others learn it. Its '
            "operator can allow it by starting vLLM with --no-enable-prefix-caching, or with shared_cache.",
        )


def _unchecked() -> UpstreamFailure:
    """Like any silence, this sends the request to another server if there is one."""
    return UpstreamFailure(Fault.TIMEOUT, "This model's server could not be checked. Try again.", 503)


def _unsupported(reason: str) -> ApiError:
    return ApiError(400, "unsupported_endpoint", f"{reason} Use another model.", param="model")
