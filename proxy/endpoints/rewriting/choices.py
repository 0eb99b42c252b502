"""llama.cpp can abort if it gives up the first of several choices, as when the prompt is empty or too long.

So such a request's prompts are first counted by the server's own template and tokenizer.
"""

import asyncio
from functools import partial

from proxy.endpoints import heavy_json
from proxy.endpoints.meter import no_prompt
from proxy.endpoints.rewriting.parsing import decode, encode
from proxy.engines.facts import dig
from proxy.engines.servers import Server
from proxy.errors import ApiError

TIMEOUT_SECONDS = 30
# Room for the IDs of over a million tokens.
MAX_ANSWER_BYTES = 8 * 1024 * 1024


async def require_fitting_prompts(
    body: bytes, is_chat: bool, model: str, server: Server, person: str
) -> None:
    """Raises `OSError` if the server does not say in time. What it cannot read, it refuses unharmed."""
    ask = partial(server.client.ask, key=server.key, max_bytes=MAX_ANSWER_BYTES)
    context = server.facts.context_of(model)
    async with asyncio.timeout(TIMEOUT_SECONDS):
        if is_chat:
            status, rendered = await ask("/apply-template", body=body)
            if status != 200:
                return
            # The answer was cut off at its bound.
            if dig(rendered, "prompt") is None:
                raise _too_long()
            body = encode(rendered)
        for question in await heavy_json.work_on(body, partial(_questions, body, model), whose=person):
            status, answer = await ask("/tokenize", body=question)
            if status != 200:
                continue
            if (tokens := dig(answer, "tokens")) == []:
                raise no_prompt()
            if not isinstance(tokens, list) or (context and len(tokens) >= context):
                raise _too_long()


def _questions(body: bytes, model: str) -> list[bytes]:
    prompt = decode(body)["prompt"]
    is_several = isinstance(prompt, list) and not isinstance(prompt[0], int)
    return [
        encode({"model": model, "content": content, "add_special": True})
        for content in (prompt if is_several else [prompt])
    ]


def _too_long() -> ApiError:
    return ApiError(400, "context_length_exceeded", "The prompt exceeds this model's context. Shorten it.")
