"""The simulated engine's one reply, in the form of each API. A word stands for a token."""

import hashlib
import time
import uuid
from collections.abc import Iterator
from typing import Any, TypeAlias

import orjson

Json: TypeAlias = dict[str, Any]

MODEL = "simulated"
REPLY = "This answer is simulated: no model is running. To front a real engine, give its URL as UPSTREAM."


def count_tokens(prompt: object) -> int:
    return len(str(prompt).split())


def embeddings(body: Json) -> Json:
    given = body.get("input")
    # A list of numbers is one input, given as token IDs.
    inputs = given if isinstance(given, list) and not isinstance(given[0], int) else [given]
    vectors = [[byte / 255 for byte in hashlib.sha256(str(item).encode()).digest()[:8]] for item in inputs]
    data = [{"object": "embedding", "index": i, "embedding": vector} for i, vector in enumerate(vectors)]
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), count_tokens(given))
    return {"object": "list", "model": MODEL, "data": data, "usage": usage}


class Answer:
    """The reply to one request: `whole` gives it as one object, and `events` as a stream."""

    prompt_field = "messages"
    limit_field = "max_tokens"

    def __init__(self, body: Json) -> None:
        reply = [f"{word} " for word in REPLY.split()]
        self.words = reply[: body.get(self.limit_field) or None]
        self.text = "".join(self.words)
        self.is_streamed = bool(body.get("stream"))
        self.is_truncated = self.words != reply
        self.prompt_tokens = count_tokens(body.get(self.prompt_field))
        self.id_and_model = {"id": f"simulated-{uuid.uuid4().hex}", "model": MODEL}

    def whole(self) -> Json:
        raise NotImplementedError

    def events(self) -> Iterator[bytes]:
        raise NotImplementedError


class CompletionAnswer(Answer):
    prompt_field = "prompt"

    def whole(self) -> Json:
        return self._chunk(self.text, len(self.words))

    def events(self) -> Iterator[bytes]:
        chunks = [self._chunk(word, count) for count, word in enumerate(self.words, start=1)]
        for chunk in (*chunks, chunks[-1] | {"choices": []}):
            yield b"data: %b\n\n" % orjson.dumps(chunk)
        yield b"data: [DONE]\n\n"

    def content(self, text: str) -> tuple[str, Json]:
        """The answer's `object` field, and the fields of a choice that carry the text."""
        return "text_completion", {"text": text}

    def _chunk(self, text: str, tokens: int) -> Json:
        kind, content = self.content(text)
        reason = "length" if self.is_truncated else "stop"
        choice = {"index": 0, "finish_reason": reason if tokens == len(self.words) else None, **content}
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": tokens}
        usage = counts | {"total_tokens": sum(counts.values())}
        return {
            **self.id_and_model,
            "object": kind,
            "created": int(time.time()),
            "choices": [choice],
            "usage": usage,
        }


class ChatAnswer(CompletionAnswer):
    prompt_field = "messages"

    def content(self, text: str) -> tuple[str, Json]:
        message = {"role": "assistant", "content": text}
        if self.is_streamed:
            return "chat.completion.chunk", {"delta": message}
        return "chat.completion", {"message": message}


class MessagesAnswer(Answer):
    def whole(self) -> Json:
        return self.id_and_model | {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "text", "text": self.text}],
            "stop_reason": "max_tokens" if self.is_truncated else "end_turn",
            "usage": {"input_tokens": self.prompt_tokens, "output_tokens": len(self.words)},
        }

    def events(self) -> Iterator[bytes]:
        whole = self.whole()
        empty = {"content": [], "stop_reason": None, "usage": whole["usage"] | {"output_tokens": 0}}
        yield _event("message_start", message=whole | empty)
        yield _event("content_block_start", index=0, content_block={"type": "text", "text": ""})
        for word in self.words:
            yield _event("content_block_delta", index=0, delta={"type": "text_delta", "text": word})
        yield _event("content_block_stop", index=0)
        yield _event("message_delta", delta={"stop_reason": whole["stop_reason"]}, usage=whole["usage"])
        yield _event("message_stop")


class ResponsesAnswer(Answer):
    prompt_field = "input"
    limit_field = "max_output_tokens"

    def whole(self) -> Json:
        status = "incomplete" if self.is_truncated else "completed"
        part = {"type": "output_text", "text": self.text, "annotations": []}
        item = {"id": "msg", "type": "message", "role": "assistant", "status": status, "content": [part]}
        counts = {"input_tokens": self.prompt_tokens, "output_tokens": len(self.words)}
        return self.id_and_model | {
            "object": "response",
            "created_at": int(time.time()),
            "status": status,
            "output": [item],
            "usage": counts | {"total_tokens": sum(counts.values())},
        }

    def events(self) -> Iterator[bytes]:
        for number, (kind, fields) in enumerate(self._steps()):
            yield _event(f"response.{kind}", sequence_number=number, **fields)

    def _steps(self) -> Iterator[tuple[str, Json]]:
        whole = self.whole()
        (item,) = whole["output"]
        position = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        yield "created", {"response": whole | {"status": "in_progress", "output": [], "usage": None}}
        yield "output_item.added", {"output_index": 0, "item": item | {"content": []}}
        yield "content_part.added", position | {"part": item["content"][0] | {"text": ""}}
        for word in self.words:
            yield "output_text.delta", position | {"delta": word, "logprobs": []}
        yield "output_item.done", {"output_index": 0, "item": item}
        yield whole["status"], {"response": whole}


ANSWERS: dict[str, type[Answer]] = {
    "/v1/chat/completions": ChatAnswer,
    "/v1/completions": CompletionAnswer,
    "/v1/messages": MessagesAnswer,
    "/v1/responses": ResponsesAnswer,
}


def _event(kind: str, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), orjson.dumps({"type": kind, **fields}))
