"""Asks a server's tokenizer for the length of a prompt that its answer did not count. This takes no slot."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import orjson

from proxy.endpoints import heavy_json
from proxy.endpoints.meter import count
from proxy.endpoints.prepared import Body, PreparedRequest
from proxy.endpoints.prompts import prompt_of
from proxy.endpoints.rewriting.parsing import decode, encode
from proxy.engines.client import UpstreamClient

T = TypeVar("T")

DEADLINE_SECONDS = 5
# Room for the IDs of over a million tokens.
MAX_ANSWER_BYTES = 8 * 1024 * 1024
# Ends the `x-request-id` of these calls, so that an engine's log tells them from the request itself.
ID_SUFFIX = "-count"
# Only these are passed on. Given a stray "prompt", a tokenizer would count that instead.
CONVERSATION_FIELDS = (
    "model", "messages", "system", "tools", "chat_template_kwargs", "add_generation_prompt",
    "continue_final_message",
)  # fmt: skip


class Tokenizer:
    def __init__(
        self, upstream: UpstreamClient, request: PreparedRequest, request_id: str, person: str
    ) -> None:
        self._upstream, self._request, self._id = upstream, request, request_id + ID_SUFFIX
        self._person = person

    async def count_prompt(self, endpoint: str) -> int | None:
        """The tokens of its text, without its media. None if the server does not say in time."""
        with contextlib.suppress(OSError):
            async with asyncio.timeout(DEADLINE_SECONDS):
                # To apply its template, an engine would fetch and decode any media again.
                is_conversation = endpoint in ("chat", "messages") and not self._request.media_items
                if is_conversation and (tokens := await self._count_conversation(endpoint)):
                    return tokens
                return await self._count_texts()
        return None

    async def _read_body(self, extract: Callable[[Body], T]) -> T:
        text = self._request.body
        return await heavy_json.work_on(text, lambda: extract(decode(text)), whose=self._person)

    async def _count_conversation(self, endpoint: str) -> int:
        conversation = await self._read_body(_conversation_of)
        if endpoint == "messages":
            return count(await self._ask("/v1/messages/count_tokens", conversation), "input_tokens")
        if self._request.engine.tokenizes_messages:
            return count(await self._ask("/tokenize", conversation), "count")
        text = (await self._ask("/apply-template", conversation)).get("prompt")
        return await self._tokenize(text) if isinstance(text, str) else 0

    async def _count_texts(self) -> int | None:
        texts, tokens = await self._read_body(lambda body: prompt_of(body, self._request.work.repeats))
        if not texts:
            return tokens
        counted = await self._tokenize("\n".join(texts))
        # The line ends that join the texts are no part of the prompt.
        return tokens + max(0, counted - len(texts) + 1) if counted else None

    async def _tokenize(self, text: str) -> int:
        engine = self._request.engine
        body = {"model": self._request.model.served_name, engine.text_field: text}
        tokens = (await self._ask("/tokenize", body | {engine.special_tokens_field: False})).get("tokens")
        return len(tokens) if isinstance(tokens, list) else 0

    async def _ask(self, path: str, body: Body) -> dict[str, Any]:
        """Empty unless the server gives a good answer."""
        client, key = self._upstream.client, self._upstream.key
        status, answer = await client.ask(path, key, body, request_id=self._id, max_bytes=MAX_ANSWER_BYTES)
        return answer if status == 200 and isinstance(answer, dict) else {}


def _conversation_of(body: Body) -> Body:
    """Its fields are written out already, so that sending them does not stall the event loop."""
    return {field: orjson.Fragment(encode(body[field])) for field in CONVERSATION_FIELDS if field in body}
