"""A request for every endpoint, and the way to rewrite and meter one without a gateway."""

import json

from aiohttp import web

from accounts.callers import Caller
from llmflow.core import config
from proxy.endpoints import ENDPOINTS
from proxy.endpoints.rewriting.isolation import Isolation
from proxy.endpoints.rewriting.prepare import prepare
from proxy.engines.catalogue import Catalogue
from proxy.engines.kinds import ENGINES
from proxy.engines.sse import EventReader
from tests.support.configuration import model, pool


def _user(part):
    return [{"role": "user", "content": [part]}]


# Each row puts a content part wherever its endpoint can take one. A new endpoint needs a row.
ROWS = {
    "/v1/chat/completions": lambda part: {"messages": _user(part)},
    "/v1/completions": lambda part: {"prompt": "Hello"},
    "/v1/responses": lambda part: {"input": _user(part), "previous_input_messages": _user(dict(part))},
    "/v1/messages": lambda part: {"messages": _user(part), "system": [dict(part)], "max_tokens": 9},
    "/v1/messages/count_tokens": lambda part: {"messages": _user(part)},
    "/v1/embeddings": lambda part: {"input": [_user(part)]},
    "/v1/rerank": lambda part: {"query": {"content": [part]}, "documents": [{"content": [dict(part)]}]},
    "/v2/rerank": lambda part: {"query": "Hello", "documents": {"content": [part]}},
    "/v1/score": lambda part: {"data_1": {"content": [part]}, "data_2": [{"content": [dict(part)]}]},
    "/tokenize": lambda part: {"messages": _user(part)},
    "/detokenize": lambda part: {"tokens": [1, 2]},
}
WITHOUT_MEDIA = {"/v1/completions", "/detokenize"}

CALLER = Caller(org="north", team="nlp", key_id="key-1")
_LIMITS = 'max_output_tokens = 100\nmedia_hosts = ["img.example"]'
CONFIG = config.loads(
    'cache_isolation = "none"\n'
    + pool()
    + model("http://a.example")
    + model("http://a.example", name="limited", extra=_LIMITS)
    + model("http://b.example", name="small", engine="llamacpp")
)
MODELS = {"vllm": "chat", "llamacpp": "small"}


def body_for(path, part=None, **fields):
    return {"model": "chat", **ROWS[path](part or {"type": "text", "text": "Hello"}), **fields}


def rewrite(path, body):
    raw = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = prepare(raw, ENDPOINTS[path], CALLER, Catalogue.of(CONFIG), CONFIG.limits, Isolation(CONFIG))
    request.engine = ENGINES[request.model.engine]
    return request


def sent(path, **fields):
    return json.loads(ENDPOINTS[path].for_engine(rewrite(path, body_for(path, **fields)))[1])


def meter_for(path, engine="vllm", **fields):
    request = rewrite(path, body_for(path, model=MODELS[engine], **fields))
    return ENDPOINTS[path].meter(request)


def relayed(meter, *chunks):
    reader = EventReader()
    events = [meter.read_event(event) for chunk in chunks for event in reader.feed(chunk)]
    return b"".join(event + b"\n\n" for event in events if event)


def payloads(stream):
    return [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: {")]


def named(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


def plain(answer):
    async def reply(request):
        return web.json_response(answer)

    return reply


def whole_stream(meter, stream):
    """What the client gets of a stream that the engine then closes."""
    *events, rest = stream.split(b"\n\n")
    outgoing = []
    for event in events:
        if not meter.done:
            outgoing.append(meter.read_event(event))
    if not meter.done:
        outgoing.append(meter.end_of_stream(rest))
    return b"".join(event + b"\n\n" for event in outgoing if event)
