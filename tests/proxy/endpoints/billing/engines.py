"""The most that each engine bills for a body, by its own rules and with a tokenizer that takes single bytes.

It shares no code with the gateway. `real.py` checks it against the engines themselves.
"""

import json

from tests.proxy.endpoints.billing.requests import EMBEDDINGS, MESSAGES, RERANK, RESPONSES, SCORE, TEXT

# A template's own words: for a conversation, for each turn or call in it, and for any other prompt.
PREAMBLE, TURN, SPECIAL = 100, 12, 4


def most_billed(engine, path, body, context):
    """Prompt and completion tokens."""
    prompts = [min(length, context) for length in _prompts(engine, path, body, context)]
    if path in (EMBEDDINGS, RERANK, SCORE):
        return sum(prompts), 0
    return sum(prompts), len(prompts) * _width(engine, path, body) * _limit(engine, path, body, context)


def _first(body, *names):
    return next((int(float(body[name])) for name in names if body.get(name) is not None), None)


def _width(engine, path, body):
    if engine == "llamacpp":
        return _first(body | body.get("extra_params", {}), "n_cmpl", "n") or 1
    return 1 if path in (RESPONSES, MESSAGES) else max(_first(body, "n") or 1, _first(body, "best_of") or 1)


def _limit(engine, path, body, context):
    if path == RESPONSES and "max_output_tokens" in body:
        body = body | {"max_tokens": body["max_output_tokens"]}
    if engine == "llamacpp":
        limit = _first(
            body | body.get("extra_params", {}), "n_predict", "max_completion_tokens", "max_tokens"
        )
    else:
        names = {RESPONSES: ["max_output_tokens"], MESSAGES: ["max_tokens"], TEXT: ["max_tokens"]}
        limit = _first(body, *names.get(path, ["max_completion_tokens", "max_tokens"]))
    return context if limit is None or limit < 0 else min(max(limit, 1), context)


def _prompts(engine, path, body, context):
    options = _written(body.get("chat_template_kwargs"))
    if engine == "vllm" or path == SCORE:
        body = {name: value for name, value in body.items() if name not in ("content", "texts")}
    if path == TEXT:
        return [_length(prompt) + SPECIAL for prompt in _inputs(body["prompt"])]
    if path in (RERANK, SCORE):
        extra = SPECIAL + options + _length(body.get("instruction", ""))
        lengths = [length for pair in _pairs(body) for length in _pair(engine, path, extra, *pair)]
    elif path == EMBEDDINGS:
        given = _inputs(body.get("content") or body.get("input") or body["messages"])
        lengths = [
            _length(each) + (SPECIAL if isinstance(each, str) else PREAMBLE + options) for each in given
        ]
    else:
        said = [body.get(name, "") for name in ("messages", "input", "system", "instructions", "documents")]
        lengths = [PREAMBLE + options + _length(said) + _written(body.get("tools"))]
    is_padded = body.get("padding") == "max_length" and path in (EMBEDDINGS, RERANK, SCORE)
    return [context] * len(lengths) if is_padded or "chat_template" in body else lengths


def _inputs(given):
    return given if isinstance(given, list) and isinstance(given[0], str | list) else [given]


def _pairs(body):
    queries = next(body[name] for name in ("query", "queries", "text_1", "data_1") if name in body)
    documents = next(
        body[name] for name in ("texts", "documents", "items", "text_2", "data_2") if name in body
    )
    return zip(queries if isinstance(queries, list) else [queries] * len(documents), documents, strict=False)


def _pair(engine, path, extra, query, document):
    if (engine, path) == ("llamacpp", RERANK):
        return [extra + _length(query) + (1 + query.count("{document}")) * _length(document)]
    # With an embedding model, the query and the document are a prompt each.
    return [extra + _length(query), SPECIAL + _length(document)]


def _written(value):
    return len(json.dumps(value, ensure_ascii=False).encode()) if value else 0


def _length(node):
    if isinstance(node, str):
        return len(node.encode())
    if isinstance(node, list):
        return sum(map(_length, node))
    if not isinstance(node, dict):
        return 1
    arguments = json.loads(node["arguments"]) if "arguments" in node else node.get("input")
    parts = [
        node.get(name) or ""
        for name in ("content", "text", "title", "output", "name", "tool_calls", "function")
    ]
    return (
        (TURN if "role" in node or "call_id" in node or arguments else 0)
        + _length(parts)
        + _written(arguments)
    )
